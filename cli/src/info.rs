//! `gpudev info`.

use std::io::Write;

use anyhow::Result;
use gpudev::probe::{
    self, BackendKind, Capabilities, DeviceInfo, Distance, Link, Topology, WriteOrdering,
};
use indicatif::HumanBytes;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde_json::{Map, Value, json};

/// An `RLIMIT_MEMLOCK` below this is too small for most packet pools.
const RECOMMENDED_MEMLOCK: u64 = 1 << 30;

pub fn run(output: &mut impl Write, as_json: bool) -> Result<()> {
    let probe_result = probe::probe();
    let memlock = Some(getrlimit(Resource::RLIMIT_MEMLOCK)?.0).filter(|&max| max != RLIM_INFINITY);
    let gpus = probe_result.indexed().map(|(index, info)| GpuReport {
        index,
        info,
        topology: info.pci.map(Topology::of).unwrap_or_default(),
        memlock,
    });
    if as_json {
        let unavailable = probe_result.unavailable.iter();
        let report = json!({
            "devices": Value::from_iter(gpus.map(|gpu| gpu.to_json())),
            "unavailable": Value::from_iter(unavailable.map(|entry| {
                json!({"backend": entry.backend.to_string(), "index": entry.index, "reason": entry.reason})
            })),
            "memlock_limit": memlock,
        });
        return crate::json::write_json(output, &report);
    }
    for gpu in gpus {
        gpu.print(output)?;
    }
    for reason in &probe_result.unavailable {
        writeln!(output, "No {reason}")?;
    }
    if probe_result.devices.is_empty() {
        writeln!(
            output,
            "The CPU device needs no GPU: try `gpudev check --device cpu`."
        )?;
    }
    Ok(())
}

/// Returns a warning for a backend that has not been validated on hardware.
pub fn get_caveat(info: &DeviceInfo) -> Option<&'static str> {
    (info.backend == BackendKind::Hsa).then_some("not run on hardware")
}

fn get_lowercase_names<T>(flags: impl Iterator<Item = (&'static str, T)>) -> Vec<String> {
    flags.map(|(name, _)| name.to_lowercase()).collect()
}

fn get_capability_names(capabilities: Capabilities) -> Vec<String> {
    get_lowercase_names(capabilities.iter_names())
}

fn format_or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("unknown".into(), |value| value.to_string())
}

struct GpuReport<'a> {
    index: usize,
    info: &'a DeviceInfo,
    topology: Topology,
    memlock: Option<u64>,
}

impl GpuReport<'_> {
    fn write_ordering(&self) -> &'static str {
        match self.info.write_ordering {
            WriteOrdering::None => "none",
            WriteOrdering::Owner => "owner",
            WriteOrdering::AllDevices => "all_devices",
        }
    }

    /// Lists system settings that restrict a capability without disabling it.
    fn collect_advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        if let Some(bar) = self
            .topology
            .bar_size
            .filter(|&bar| bar < self.info.total_memory)
        {
            advice.push(format!(
                "NICs and the CPU can map only {} of GPU memory at once: turn on Resizable BAR \
                 and Above 4G Decoding in the firmware",
                HumanBytes(bar)
            ));
        }
        if let (Some(current), Some(maximum)) = (self.topology.link, self.topology.max_link)
            && current.lanes < maximum.lanes
        {
            advice.push(format!(
                "the link has {} of the GPU's {} lanes: try a wider slot",
                current.lanes, maximum.lanes
            ));
        }
        if let Some(limit) = self.memlock.filter(|&limit| limit < RECOMMENDED_MEMLOCK) {
            advice.push(format!(
                "the memlock limit lets a NIC pin only {} without CAP_IPC_LOCK: raise `ulimit -l`",
                HumanBytes(limit)
            ));
        }
        advice
    }

    fn to_json(&self) -> Value {
        let Self { info, topology, .. } = self;
        let link = |link: Link| json!({"gigatransfers": link.gigatransfers, "lanes": link.lanes});
        let version = |(major, minor)| format!("{major}.{minor}");
        json!({
            "index": self.index,
            "backend": info.backend.to_string(),
            "caveat": get_caveat(info),
            "name": info.name,
            "uuid": info.uuid.to_string(),
            "pci": info.pci.map(|pci| pci.to_string()),
            "numa_node": info.numa_node,
            "total_memory": info.total_memory,
            "processors": info.processors,
            "target": info.target,
            "compute_capability": info.compute_capability.map(version),
            "driver_version": version(info.driver_version),
            "page_size": info.page_size,
            "capabilities": get_capability_names(info.capabilities),
            "missing": Value::from_iter(info.missing.iter().map(|missing| {
                json!({"capability": get_capability_names(missing.capability).concat(), "remedy": missing.remedy})
            })),
            "advice": self.collect_advice(),
            "write_ordering": self.write_ordering(),
            "flush_methods": get_lowercase_names(info.flush_methods.iter_names()),
            "link": topology.link.map(link),
            "max_link": topology.max_link.map(link),
            "bar_size": topology.bar_size,
            "nics": Value::from_iter(topology.nics.iter().map(|nic| json!({
                "pci": nic.pci.to_string(),
                "interfaces": nic.interfaces,
                "distance": match nic.distance {
                    Distance::Switch => "switch",
                    Distance::RootComplex => "root_complex",
                    Distance::OtherNode => "other_node",
                },
            }))),
            "attributes": Map::from_iter(info.attributes.iter().map(|&(name, value)| (name.into(), value.into()))),
        })
    }

    fn print(&self, output: &mut impl Write) -> Result<()> {
        let Self {
            index,
            info,
            topology,
            ..
        } = self;
        let caveat = get_caveat(info)
            .map(|caveat| format!(" ({caveat})"))
            .unwrap_or_default();
        writeln!(output, "GPU {index}: {}{caveat}", info.name)?;
        let mut print_row = |label: &str, text: String| writeln!(output, "  {label:<13}{text}");
        let (major, minor) = info.driver_version;
        print_row("driver", format!("{} {major}.{minor}", info.backend))?;
        print_row("UUID", info.uuid.to_string())?;
        print_row(
            "target",
            format!("{}, {} multiprocessors", info.target, info.processors),
        )?;
        let [memory, page] = [info.total_memory, info.page_size as u64].map(HumanBytes);
        let bar = format_or_unknown(topology.bar_size.map(HumanBytes));
        print_row("memory", format!("{memory} in pages of {page}, BAR {bar}"))?;
        print_row(
            "PCI",
            format!(
                "{}, NUMA node {}",
                format_or_unknown(info.pci),
                format_or_unknown(info.numa_node)
            ),
        )?;
        let max_link = topology
            .max_link
            .map(|link| format!(", at most {link}"))
            .unwrap_or_default();
        print_row("link", format_or_unknown(topology.link) + &max_link)?;
        for nic in &topology.nics {
            print_row(
                "NIC",
                format!(
                    "{} [{}]: {}",
                    nic.pci,
                    nic.interfaces.join(" "),
                    nic.distance
                ),
            )?;
        }
        if topology.nics.is_empty() {
            print_row("NIC", "none on the PCI bus".into())?;
        }
        let flush = get_lowercase_names(info.flush_methods.iter_names()).join(" ");
        print_row(
            "NIC writes",
            format!("ordering {}, flush [{flush}]", self.write_ordering()),
        )?;
        print_row(
            "capabilities",
            get_capability_names(info.capabilities).join(" "),
        )?;
        for missing in &info.missing {
            print_row(
                "missing",
                format!(
                    "{}: {}",
                    get_capability_names(missing.capability).concat(),
                    missing.remedy
                ),
            )?;
        }
        for advice in self.collect_advice() {
            print_row("advice", advice)?;
        }
        writeln!(output, "  attributes")?;
        for (name, value) in &info.attributes {
            writeln!(output, "    {name:<46}{value}")?;
        }
        Ok(writeln!(output)?)
    }
}

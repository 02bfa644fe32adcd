//! Attaches an XDP program, or reports the driver's reason and a fix.

use std::os::fd::OwnedFd;

use anyhow::{Result, anyhow};
use nix::errno::Errno;

use super::Link;
use super::bpf::Program;
use super::netlink::{self, AttachedProgram, XdpMode};

pub const BPF_CAPABILITIES: &str = "CAP_BPF and CAP_NET_ADMIN";

/// Returns the BPF link. The program stays attached until that is closed.
pub fn attach_program(link: &Link, program: &Program) -> Result<OwnedFd> {
    program.attach(link.index).map_err(|errno| {
        let explanation = explain_failure(link, program, errno);
        anyhow!(
            "cannot attach an XDP program to {}: {explanation}",
            link.name
        )
    })
}

pub fn explain_missing_capability(capability: &str) -> String {
    format!(
        "it needs {capability}: run as root, or \
         `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep` this program"
    )
}

fn explain_failure(link: &Link, program: &Program, errno: Errno) -> String {
    if matches!(errno, Errno::EPERM | Errno::EACCES) {
        return explain_missing_capability(BPF_CAPABILITIES);
    }
    if let Some(other) = netlink::get_link(link.index)
        .ok()
        .and_then(|info| info.xdp_program)
    {
        return explain_conflict(link, program, other);
    }
    // bpf(2) returns only an errno. The same request through netlink also returns the reason.
    let reason = match netlink::attach_xdp(link.index, program.fd(), XdpMode::Default) {
        Err(error) => error.reason,
        Ok(()) => {
            let _ = netlink::detach_xdp(link.index, program.fd(), XdpMode::Default);
            None
        }
    };
    let reason =
        reason.unwrap_or_else(|| format!("{} (`dmesg` may give the reason)", errno.desc()));
    let fix = suggest_fix(&reason, &link.name, link.get_max_queue_counts());
    let fix = fix.map_or(String::new(), |fix| format!("{fix}, or "));
    format!("{}: {fix}use --io packet", reason.trim_end_matches('.'))
}

fn explain_conflict(link: &Link, program: &Program, other: AttachedProgram) -> String {
    let (name, id) = (&link.name, other.id);
    // `program` is not attached, so this changes nothing. Its errno tells how `other` is attached.
    let probe = netlink::detach_xdp(link.index, program.fd(), other.mode);
    if probe.is_err_and(|error| error.errno == Errno::EBUSY) {
        return format!(
            "a BPF link holds XDP program {id} there: stop the process that attached it, or find \
             the link with `bpftool link show` and run `bpftool link detach id LINK_ID`"
        );
    }
    let mode = match other.mode {
        XdpMode::Generic => "xdpgeneric",
        _ => "xdpdrv",
    };
    format!("XDP program {id} is already attached: run `ip link set dev {name} {mode} off`")
}

/// `max_queue_counts` is the maximum number of separate receive queues and of combined channels.
fn suggest_fix(reason: &str, name: &str, max_queue_counts: [u32; 2]) -> Option<String> {
    let mentions = |terms: &[&str]| terms.iter().any(|term| reason.contains(term));
    Some(if mentions(&["Peer MTU"]) {
        format!("run `ip link set dev {name} mtu 1500`, and the same on its peer")
    } else if mentions(&["MTU", "mtu", "frame size"]) {
        format!("run `ip link set dev {name} mtu 1500`")
    } else if mentions(&["LRO"]) {
        format!("run `ethtool -K {name} lro off`")
    } else if mentions(&["HW-GRO"]) {
        format!("run `ethtool -K {name} rx-gro-hw off`")
    } else if mentions(&["header-data split"]) {
        format!("run `ethtool -G {name} tcp-data-split off`")
    } else if mentions(&["peer tx queues"]) {
        format!("run `ethtool -L {name} rx COUNT` with the number of its peer's send queues")
    } else if mentions(&["XDP queues", "half the maximum"]) {
        // ENA and gve reserve a send queue for XDP for each receive queue.
        match max_queue_counts.map(|count| count / 2) {
            [0, 0] => return None,
            [count, 0] => format!("run `ethtool -L {name} rx {count} tx {count}`"),
            [_, count] => format!("run `ethtool -L {name} combined {count}`"),
        }
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use super::super::bpf::SocketMap;
    use super::super::link::tests::{create_veth, run_command};
    use super::super::requirements::{Requirements, XdpRequirements};
    use super::super::xdp_program;
    use super::*;

    /// The reasons are excerpts from `ena_xdp_set`, `gve_verify_xdp_configuration` and
    /// `netvsc_xdp_set` in Linux 7.3.
    #[test]
    fn each_cloud_driver_reason_has_a_fix() {
        let (ena, gve) = ([0, 8], [16, 0]);
        for (reason, max_queue_counts, expected_command) in [
            (
                "the current MTU is larger than the maximum allowed MTU",
                ena,
                "ip link set dev e mtu 1500",
            ),
            (
                "there is no enough space for allocating XDP queues",
                ena,
                "ethtool -L e combined 4",
            ),
            (
                "XDP is not supported for mtu 8896.",
                gve,
                "ip link set dev e mtu 1500",
            ),
            (
                "XDP is not supported when HW-GRO is on.",
                gve,
                "ethtool -K e rx-gro-hw off",
            ),
            (
                "XDP is not supported when header-data split is enabled.",
                gve,
                "ethtool -G e tcp-data-split off",
            ),
            (
                "less than or equal to half the maximum number of RX/TX queues",
                gve,
                "ethtool -L e rx 8 tx 8",
            ),
            ("XDP: not support LRO", [0, 4], "ethtool -K e lro off"),
        ] {
            let fix = suggest_fix(reason, "e", max_queue_counts);
            assert_eq!(fix, Some(format!("run `{expected_command}`")), "{reason}");
        }
        assert_eq!(
            suggest_fix("XDP is not supported on this queue format.", "e", gve),
            None
        );
    }

    fn create_port_and_program() -> Option<(Link, Program)> {
        let link = create_veth()?;
        let program = xdp_program::plain(&SocketMap::new(1).unwrap(), false);
        Some((link, program.unwrap()))
    }

    #[test]
    fn suggested_command_removes_a_program_in_either_mode() {
        let Some((link, program)) = create_port_and_program() else {
            return;
        };
        let other = xdp_program::plain(&SocketMap::new(1).unwrap(), false).unwrap();
        for mode in [XdpMode::Native, XdpMode::Generic] {
            netlink::attach_xdp(link.index, other.fd(), mode).unwrap();
            let message = attach_program(&link, &program).unwrap_err().to_string();
            run_command(message.split('`').nth(1).unwrap());
            attach_program(&link, &program).unwrap();
        }
    }

    #[test]
    fn detached_program_is_an_error() {
        let Some((mut link, program)) = create_port_and_program() else {
            return;
        };
        let bpf_link = attach_program(&link, &program).unwrap();
        let requirements = XdpRequirements {
            // A placeholder, so that the test can close the real link.
            _bpf_link: tempfile::tempfile().unwrap().into(),
            program: netlink::get_link(link.index).unwrap().xdp_program,
            queue_count: link.receive_queues().0,
            max_mtu: link.mtu(),
            restores_vlan_tags: true,
            is_zero_copy: false,
        };
        link.start_monitoring(Requirements::Xdp(requirements))
            .unwrap();
        link.check().unwrap();
        drop(bpf_link);
        assert!(
            link.check()
                .unwrap_err()
                .to_string()
                .contains("was detached")
        );
    }
}

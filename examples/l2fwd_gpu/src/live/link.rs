//! A network interface: its settings, and whether it is up.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::fmt;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;

use super::netlink::{self, LinkInfo};
use super::nic_drops::NicDropCounter;
use super::requirements::Requirements;
use super::sys::{self, Plain};

// From <linux/ethtool.h>.
const GET_DRIVER: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const GET_FLAGS: u32 = 0x25;
const GET_CHANNELS: u32 = 0x3c;
const STATISTICS_STRING_SET: u32 = 1;
const STRING_SIZE: usize = 32;
/// The word of `ethtool_drvinfo` that holds `n_stats`.
const STATISTIC_COUNT_WORD: usize = 45;
const FLAG_RX_VLAN: u32 = 1 << 8;
const FLAG_LRO: u32 = 1 << 15;

pub type InterfaceName = [c_char; libc::IFNAMSIZ];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Up,
    Down,
    NoCarrier,
}

/// What all clones of a [`Link`] share.
#[derive(Default)]
struct SharedState {
    /// As of the last [`Link::check`].
    mtu: AtomicUsize,
    requirements: OnceLock<Requirements>,
    /// Held while the statistics are read and applied.
    statistics_lock: Mutex<()>,
    nic_drops: NicDropCounter,
    /// The part of the port's `tx_dropped` that is already counted, or is not the forwarder's.
    known_tx_drops: AtomicU64,
}

/// An interface, promiscuous for as long as this or a clone lives.
#[derive(Clone)]
pub struct Link {
    pub name: String,
    pub index: u32,
    shared: Arc<SharedState>,
    state: State,
    control: Arc<OwnedFd>,
}

impl Link {
    pub fn open(name: &str) -> Result<Self> {
        let info = netlink::find_link(name).map_err(|error| match error.errno {
            // The last two are for a name past the length limit.
            Errno::ENODEV | Errno::ERANGE | Errno::EMSGSIZE => {
                anyhow!("there is no port {name:?}: `ip link` lists the ports")
            }
            errno => anyhow!("cannot look up the port {name:?}: {errno}"),
        })?;
        let control = sys::raw_socket(libc::AF_PACKET).map_err(|error| match error {
            Errno::EPERM => anyhow!(
                "opening {name} needs the capability CAP_NET_RAW: run as root, or \
                 `setcap cap_net_raw+ep` this program"
            ),
            error => anyhow!("cannot open {name}: {error}"),
        })?;
        let link = Self {
            // Suggested commands use the primary name, because not every tool accepts an altname.
            name: info.name,
            index: info.index,
            shared: Arc::default(),
            state: State::Up,
            control: Arc::new(control),
        };
        link.claim().with_context(|| format!("cannot use {name}"))?;
        Ok(link)
    }

    fn claim(&self) -> Result<()> {
        // SAFETY: the union is fully initialized, and SIOCGIFHWADDR sets `ifru_hwaddr`.
        let kind = unsafe { self.ask(libc::SIOCGIFHWADDR, None)?.ifru_hwaddr.sa_family };
        // Loopback is refused too: each frame sent on it would arrive again, for ever.
        ensure!(
            kind == libc::ARPHRD_ETHER,
            "it is not an Ethernet port: name a NIC, a veth or a tap"
        );
        self.read_mtu()?;
        ensure!(
            self.state()? != State::Down,
            "it is down: run `ip link set dev {} up`",
            self.name
        );
        // The kernel undoes this when the socket closes, however the process ends.
        let promiscuous = libc::packet_mreq {
            mr_ifindex: self.index as i32,
            mr_type: libc::PACKET_MR_PROMISC as u16,
            ..Plain::zeroed()
        };
        let join = libc::PACKET_ADD_MEMBERSHIP;
        Ok(sys::set_option(
            &self.control,
            libc::SOL_PACKET,
            join,
            promiscuous,
        )?)
    }

    /// Checks `requirements` now and in each [`check`](Self::check), and starts to count the NIC's
    /// drops. Call it once, when the sockets are open.
    pub fn start_monitoring(&self, requirements: Requirements) -> Result<()> {
        let requirements = self.shared.requirements.get_or_init(|| requirements);
        let info = self.update_statistics()?;
        self.take_nic_drop_count();
        requirements.check(self, &info)
    }

    /// Returns a message if the state has changed. Fails if the interface is gone, or no longer
    /// meets its requirements.
    pub fn check(&mut self) -> Result<Option<String>> {
        let name = &self.name;
        let Ok(state) = self.read_mtu().and_then(|()| self.state()) else {
            bail!(self.describe_disappearance());
        };
        let info = self.update_statistics()?;
        if let Some(requirements) = self.shared.requirements.get() {
            requirements.check(self, &info)?;
        }
        let changed = std::mem::replace(&mut self.state, state) != state;
        Ok(changed.then(|| match state {
            State::Up => format!("{name} is up again"),
            State::Down => {
                format!("{name} is down: `ip link set dev {name} up` resumes forwarding")
            }
            State::NoCarrier => format!("{name} is down, with no carrier: check its cable or peer"),
        }))
    }

    fn describe_disappearance(&self) -> String {
        let name = &self.name;
        format!("{name} has disappeared: create it or plug it in again, then restart")
    }

    /// Reads the port's counters, for [`take_nic_drop_count`](Self::take_nic_drop_count) and
    /// [`claim_tx_drops`](Self::claim_tx_drops).
    pub fn update_statistics(&self) -> Result<LinkInfo> {
        let _guard = self.shared.statistics_lock.lock();
        let known_drops = &self.shared.known_tx_drops;
        let known_count = known_drops.load(Ordering::Relaxed);
        let info = netlink::get_link(self.index).map_err(|error| match error.errno {
            Errno::ENODEV => anyhow!(self.describe_disappearance()),
            errno => anyhow!("cannot read the statistics of {}: {errno}", self.name),
        })?;
        // ixgbe reports a queue without descriptors in none of the standard counters.
        // SAFETY: ixgbe's statistic count, `IXGBE_STATS_LEN`, is fixed when the port is created.
        let read_ixgbe_drops = || unsafe { self.read_driver_statistic("rx_no_dma_resources") };
        let driver_drops = self.has_driver("ixgbe").then(read_ixgbe_drops).flatten();
        (self.shared.nic_drops).update(
            &info.statistics,
            driver_drops.unwrap_or(0),
            self.is_zero_copy(),
        );
        // While the port is up, none of its drops is a frame that was discarded for lack of carrier.
        if self.state() == Ok(State::Up) {
            let (total, order) = (info.statistics.tx_dropped, Ordering::Relaxed);
            let _ = known_drops.compare_exchange(known_count, total, order, order);
        }
        Ok(info)
    }

    /// Returns the frames that the NIC had no buffer for, and that no thread has counted yet.
    pub fn take_nic_drop_count(&self) -> u64 {
        self.shared.nic_drops.take_count()
    }

    /// Records a drop in `tx_dropped` that the kernel also reported to the sender.
    pub fn record_tx_drop(&self) {
        self.shared.known_tx_drops.fetch_add(1, Ordering::Relaxed);
    }

    /// Returns up to `max_count` drops in `tx_dropped` that were reported to no sender.
    pub fn claim_tx_drops(&self, max_count: u64) -> u64 {
        let _guard = self.shared.statistics_lock.lock();
        let total = netlink::get_link(self.index).map_or(0, |info| info.statistics.tx_dropped);
        let known_drops = &self.shared.known_tx_drops;
        let count = max_count.min(total.saturating_sub(known_drops.load(Ordering::Relaxed)));
        known_drops.fetch_add(count, Ordering::Relaxed);
        count
    }

    fn is_zero_copy(&self) -> bool {
        (self.shared.requirements.get()).is_some_and(Requirements::is_zero_copy)
    }

    pub fn mtu(&self) -> usize {
        self.shared.mtu.load(Ordering::Relaxed)
    }

    fn read_mtu(&self) -> nix::Result<()> {
        // SAFETY: the union is fully initialized, and SIOCGIFMTU sets `ifru_mtu`.
        let mtu = unsafe { self.ask(libc::SIOCGIFMTU, None)?.ifru_mtu };
        self.shared.mtu.store(mtu as usize, Ordering::Relaxed);
        Ok(())
    }

    fn state(&self) -> nix::Result<State> {
        self.get_state_by_name(self.get_current_name()?)
    }

    pub fn get_state_by_name(&self, name: InterfaceName) -> nix::Result<State> {
        let reply = self.call_ioctl(libc::SIOCGIFFLAGS, |request| request.ifr_name = name)?;
        // SAFETY: the union is fully initialized, and SIOCGIFFLAGS sets `ifru_flags`.
        let flags = i32::from(unsafe { reply.ifr_ifru.ifru_flags });
        Ok(match (flags & libc::IFF_UP, flags & libc::IFF_RUNNING) {
            (0, _) => State::Down,
            (_, 0) => State::NoCarrier,
            _ => State::Up,
        })
    }

    /// A port can be renamed, and its name given to another.
    pub fn get_current_name(&self) -> nix::Result<InterfaceName> {
        let set_index =
            |request: &mut libc::ifreq| request.ifr_ifru.ifru_ifindex = self.index as i32;
        Ok(self.call_ioctl(libc::SIOCGIFNAME, set_index)?.ifr_name)
    }

    pub fn is_veth(&self) -> bool {
        self.has_driver("veth")
    }

    fn has_driver(&self, name: &str) -> bool {
        equals_c_string(&self.ethtool(GET_DRIVER)[1..], name)
    }

    /// Reads a counter of `ethtool -S`.
    ///
    /// # Safety
    /// The driver's statistic count does not grow during the call. Older kernels write that many
    /// entries whatever the size of the buffer.
    unsafe fn read_driver_statistic(&self, name: &str) -> Option<u64> {
        let count = self.ethtool(GET_DRIVER)[STATISTIC_COUNT_WORD];
        let read_table = |header: &[u32], entry_size: usize| {
            let mut words = header.to_vec();
            words.resize(header.len() + count as usize * entry_size / 4, 0);
            self.ask(libc::SIOCETHTOOL, Some(&mut words)).ok()?;
            Some(words.split_off(header.len()))
        };
        if count == 0 {
            return None;
        }
        let names = read_table(&[GET_STRINGS, STATISTICS_STRING_SET, count], STRING_SIZE)?;
        let index =
            (names.chunks(STRING_SIZE / 4)).position(|entry| equals_c_string(entry, name))?;
        let values = read_table(&[GET_STATISTICS, count], size_of::<u64>())?;
        Some(bytemuck::pod_read_unaligned(bytemuck::cast_slice(
            &values[2 * index..][..2],
        )))
    }

    pub fn strips_vlan_tags(&self) -> bool {
        self.ethtool(GET_FLAGS)[1] & FLAG_RX_VLAN != 0
    }

    pub fn has_lro(&self) -> bool {
        self.ethtool(GET_FLAGS)[1] & FLAG_LRO != 0
    }

    /// The maximum number of separate receive queues, and of combined channels.
    pub fn get_max_queue_counts(&self) -> [u32; 2] {
        let channels = self.ethtool(GET_CHANNELS);
        [channels[1], channels[4]]
    }

    /// How many receive queues are in use, and what `ethtool -L` calls them.
    pub fn receive_queues(&self) -> (u32, &'static str) {
        self.queues(5, "rx")
    }

    pub fn send_queues(&self) -> (u32, &'static str) {
        self.queues(6, "tx")
    }

    fn queues(&self, word: usize, kind: &'static str) -> (u32, &'static str) {
        let answer = self.ethtool(GET_CHANNELS);
        let combined = answer[8];
        let kind = if combined > 0 { "combined" } else { kind };
        ((answer[word] + combined).max(1), kind)
    }

    /// The answer to a query, in words. It is zeros where the driver has none.
    fn ethtool(&self, command: u32) -> [u32; 64] {
        let mut answer = [0; 64];
        answer[0] = command;
        let _ = self.ask(libc::SIOCETHTOOL, Some(&mut answer));
        answer
    }

    fn ask(
        &self,
        request: libc::c_ulong,
        data: Option<&mut [u32]>,
    ) -> nix::Result<libc::__c_anonymous_ifr_ifru> {
        let name = self.get_current_name()?;
        let reply = self.call_ioctl(request, |arguments| {
            arguments.ifr_name = name;
            if let Some(data) = data {
                arguments.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
            }
        })?;
        Ok(reply.ifr_ifru)
    }

    fn call_ioctl(
        &self,
        request: libc::c_ulong,
        set_arguments: impl FnOnce(&mut libc::ifreq),
    ) -> nix::Result<libc::ifreq> {
        // SAFETY: `ifreq` holds only integers and raw pointers, for which zero is valid.
        let mut arguments: libc::ifreq = unsafe { std::mem::zeroed() };
        set_arguments(&mut arguments);
        // SAFETY: the requests in this file write only `arguments`, and the buffer that `ask`
        // borrows for `ifru_data`, which each caller sizes for the reply of its ethtool command.
        Errno::result(unsafe {
            libc::ioctl(self.control.as_raw_fd(), request as _, &mut arguments)
        })?;
        Ok(arguments)
    }
}

fn equals_c_string(words: &[u32], text: &str) -> bool {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    bytes.split(|&byte| byte == 0).next() == Some(text.as_bytes())
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.is_zero_copy() {
            " (zero-copy)"
        } else {
            ""
        };
        write!(formatter, "{}{mode}", self.name)
    }
}

#[cfg(test)]
pub mod tests {
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::tests::skip::report_skip;

    pub fn run_command(line: &str) {
        let words = Vec::from_iter(line.split(' '));
        let status = Command::new(words[0]).args(&words[1..]).status();
        assert!(status.unwrap().success(), "{line}");
    }

    /// Moves the test's thread into a new network namespace with one veth pair.
    pub fn create_veth() -> Option<Link> {
        let has_ip = Command::new("ip").arg("-V").output().is_ok();
        if !has_ip || unshare(CloneFlags::CLONE_NEWNET).is_err() {
            report_skip("live ports need root and `ip`");
            return None;
        }
        run_command("ip link add name a up type veth peer name peer");
        Some(Link::open("a").unwrap())
    }

    #[test]
    fn driver_statistic_is_found_by_name() {
        let Some(link) = create_veth() else { return };
        let peer_index = netlink::find_link("peer").unwrap().index;
        // SAFETY: nothing changes the veth's queue count, which sets its statistic count.
        let read_statistic = |name| unsafe { link.read_driver_statistic(name) };
        assert_eq!(read_statistic("peer_ifindex"), Some(peer_index.into()));
        assert_eq!(read_statistic("rx_queue_0_drops"), Some(0));
        assert_eq!(read_statistic("peer"), None);
    }
}

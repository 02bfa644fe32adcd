//! Three network namespaces in a row: `left:l0 - a:middle:b - r0:right`. They have no names, and
//! vanish with the process.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{self, Command, Output};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, bind, recvmsg, send,
    setsockopt, socket, sockopt,
};
use nix::sys::time::TimeVal;

use super::{ChildProcess, assert_rejected, build_command, report_skip};

/// Whether the kernel is this version or later.
pub fn is_linux(version: [u32; 2]) -> bool {
    let system = nix::sys::utsname::uname().unwrap();
    let release = system.release().to_str().unwrap().split('.');
    release
        .map_while(|number| number.parse::<u32>().ok())
        .ge(version)
}

pub fn xdp_sees_tags() -> bool {
    is_linux([6, 8]) && Path::new("/sys/kernel/btf/vmlinux").exists()
}

pub struct Namespace(File);

impl Namespace {
    fn new() -> nix::Result<Self> {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            // IPv6 would add frames of its own. A kernel without it has no such file.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            Ok(Self(File::open("/proc/thread-self/ns/net").unwrap()))
        };
        thread::spawn(create).join().unwrap()
    }

    /// The sockets and processes that `action` makes belong to this namespace.
    pub fn enter<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            action()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// The output of a command that must succeed. Its words are split at spaces.
    pub fn run(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Says whether a command succeeded.
    pub fn tries(&self, line: &str) -> bool {
        self.output(line).status.success()
    }

    fn output(&self, line: &str) -> Output {
        let words: Vec<_> = line.split_whitespace().collect();
        self.enter(|| Command::new(words[0]).args(&words[1..]).output())
            .unwrap()
    }

    /// A veth takes a moment to notice its carrier, and discards what it is given until then.
    pub fn wait_for_carrier(&self, ports: usize) {
        let start = Instant::now();
        while self.run("ip link show").matches("state UP").count() < ports {
            assert!(start.elapsed() < super::TIMEOUT, "a port has no carrier");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// How many frames have reached a port.
    pub fn arrivals(&self, port: &str) -> u64 {
        let table = self
            .enter(|| fs::read_to_string("/proc/thread-self/net/dev"))
            .unwrap();
        let row = table
            .lines()
            .find_map(|row| row.trim().strip_prefix(&format!("{port}:")));
        row.unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}

pub struct Network {
    pub left: Namespace,
    pub middle: Namespace,
    pub right: Namespace,
}

impl Network {
    /// Creates the namespaces with no ports. Reports a skip without the privilege or the tools.
    pub fn create_empty() -> Option<Self> {
        let has_tools = ["ip", "tc", "ping", "ethtool"]
            .iter()
            .all(|tool| Command::new(tool).arg("-V").output().is_ok());
        let (true, Ok(left), Ok(middle), Ok(right)) = (
            has_tools,
            Namespace::new(),
            Namespace::new(),
            Namespace::new(),
        ) else {
            report_skip("live ports need root, `ip`, `tc`, `ping` and `ethtool`");
            return None;
        };
        Some(Self {
            left,
            middle,
            right,
        })
    }

    /// Connects the namespaces with two veth pairs.
    pub fn new(mtu: usize, queues: usize) -> Option<Self> {
        let network = Self::create_empty()?;
        let shape = format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
        for (port, end, namespace) in network.list_links() {
            let peer = format!("{end} {shape} netns {}", namespace.path());
            network.middle.run(&format!(
                "ip link add name {port} {shape} type veth peer name {peer}"
            ));
        }
        network.bring_up();
        Some(network)
    }

    /// Each port of the forwarder, with its peer and the peer's namespace.
    pub fn list_links(&self) -> [(&'static str, &'static str, &Namespace); 2] {
        [("a", "l0", &self.left), ("b", "r0", &self.right)]
    }

    /// Sets all four ports up, and gives the outer two the addresses 192.0.2.1 and 192.0.2.2.
    pub fn bring_up(&self) {
        for (host, (port, end, namespace)) in (1..).zip(self.list_links()) {
            self.middle.run(&format!("ip link set dev {port} up"));
            namespace.run(&format!("ip address add 192.0.2.{host}/24 dev {end}"));
            namespace.run(&format!("ip link set dev {end} up"));
        }
        self.wait_for_carrier();
    }

    pub fn wait_for_carrier(&self) {
        for (namespace, port_count) in [(&self.left, 1), (&self.middle, 2), (&self.right, 1)] {
            namespace.wait_for_carrier(port_count);
        }
    }

    /// Gives host 1 on the left, and host 2, an interface with the address 198.51.100.HOST. Says
    /// whether the kernel has the kind that `device` describes.
    pub fn stack(&self, device: impl Fn(usize) -> String) -> bool {
        [(&self.left, 1), (&self.right, 2)]
            .iter()
            .all(|&(namespace, host)| {
                let is_made = namespace.tries(&format!("ip link add name top {}", device(host)));
                if is_made {
                    namespace.run(&format!("ip address add 198.51.100.{host}/24 dev top"));
                    namespace.run("ip link set dev top up");
                }
                is_made
            })
    }

    /// Does what the forwarder asks for where XDP cannot see offloaded tags.
    pub fn prepare_for_xdp(&self) {
        if xdp_sees_tags() {
            return;
        }
        for (port, end, namespace) in self.list_links() {
            namespace.run(&format!(
                "ethtool -K {end} txvlan off tx-vlan-stag-hw-insert off"
            ));
            self.middle.run(&format!("ethtool -K {port} rxvlan off"));
        }
    }

    #[track_caller]
    pub fn assert_start_fails(&self, arguments: &str, expected_message: &str) {
        let mut command = build_command(&format!("{arguments} --duration 0.1"));
        let output = self.middle.enter(|| command.output()).unwrap();
        assert_rejected(&output, expected_message);
    }

    /// Starts the forwarder in the middle, and waits until it is ready.
    pub fn forward(&self, arguments: &str) -> ChildProcess {
        if arguments.contains("--io xdp") {
            self.prepare_for_xdp();
        }
        let running = self
            .middle
            .enter(|| ChildProcess::start(build_command(arguments).arg("--json")));
        running.wait_for_message("forwarding on");
        running
    }
}

/// Sends and receives whole frames on a port.
pub struct Wire(pub OwnedFd);

impl Wire {
    pub fn sender(namespace: &Namespace, port: &str) -> Self {
        Self::open(namespace, port, 0)
    }

    pub fn new(namespace: &Namespace, port: &str) -> Self {
        let wire = Self::open(namespace, port, libc::ETH_P_ALL as u16);
        wire.enable(libc::PACKET_AUXDATA);
        wire.enable(libc::PACKET_IGNORE_OUTGOING);
        setsockopt(&wire.0, sockopt::RcvBufForce, &(16 << 20)).unwrap();
        wire.set_timeout(super::TIMEOUT);
        wire
    }

    fn open(namespace: &Namespace, port: &str, protocol: u16) -> Self {
        namespace.enter(|| {
            let fd = socket(
                AddressFamily::Packet,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                None,
            )
            .unwrap();
            let mut addresses = getifaddrs()
                .unwrap()
                .filter(|entry| entry.interface_name == port);
            let mut address = addresses
                .find_map(|entry| Some(*entry.address?.as_link_addr()?.as_ref()))
                .unwrap();
            address.sll_protocol = protocol.to_be();
            // SAFETY: this is a whole `sockaddr_ll`.
            let address = unsafe {
                <nix::sys::socket::LinkAddr as nix::sys::socket::SockaddrLike>::from_raw(
                    (&raw const address).cast(),
                    None,
                )
            };
            bind(fd.as_raw_fd(), &address.unwrap()).unwrap();
            Self(fd)
        })
    }

    pub fn enable(&self, option: libc::c_int) {
        let on: libc::c_int = 1;
        // SAFETY: the option is an integer.
        let status = unsafe {
            libc::setsockopt(
                self.0.as_raw_fd(),
                libc::SOL_PACKET,
                option,
                (&raw const on).cast(),
                4,
            )
        };
        assert_eq!(status, 0);
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let timeout = TimeVal::new(timeout.as_secs() as _, timeout.subsec_micros().into());
        setsockopt(&self.0, sockopt::ReceiveTimeout, &timeout).unwrap();
        setsockopt(&self.0, sockopt::SendTimeout, &timeout).unwrap();
    }

    /// Says whether the port took it.
    pub fn send(&self, frame: &[u8]) -> bool {
        send(self.0.as_raw_fd(), frame, MsgFlags::empty()).is_ok()
    }

    /// The next frame, with its VLAN tag back in place.
    pub fn receive(&self) -> Option<Vec<u8>> {
        let (mut frame, mut control) = (vec![0; 1 << 16], nix::cmsg_space!(libc::tpacket_auxdata));
        let mut parts = [IoSliceMut::new(&mut frame)];
        let (fd, flags) = (self.0.as_raw_fd(), MsgFlags::empty());
        let message = match recvmsg::<()>(fd, &mut parts, Some(&mut control), flags) {
            // The end of another test's child can interrupt a wait that has a time-out.
            Err(Errno::EINTR) => return self.receive(),
            Err(Errno::EAGAIN) => return None,
            message => message.unwrap(),
        };
        let Some(ControlMessageOwned::Unknown(details)) = message.cmsgs().unwrap().next() else {
            panic!("the kernel gave no details of the frame");
        };
        // SAFETY: this is what PACKET_AUXDATA gives.
        let details = unsafe {
            details
                .data_bytes
                .as_ptr()
                .cast::<libc::tpacket_auxdata>()
                .read_unaligned()
        };
        frame.truncate(details.tp_snaplen as usize);
        if details.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            frame.splice(
                12..12,
                [details.tp_vlan_tpid, details.tp_vlan_tci]
                    .into_iter()
                    .flat_map(u16::to_be_bytes),
            );
        }
        Some(frame)
    }
}

//! `fork` and `SIGSTOP` while other threads use the library. The tests use the CPU device, because
//! a GPU driver does not work in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use gpudev::{Device, Error, Flag, Location, Pool, PoolConfig, Selector};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::common::*;

/// Runs `child_main` in a forked child, which `SIGALRM` terminates if it hangs.
fn fork_child(child_main: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only glibc and the library, which both support `fork`, and never
    // returns to the test harness.
    unsafe {
        match fork().unwrap() {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                libc::alarm(TIMEOUT.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(child_main)).is_err().into())
            }
        }
    }
}

fn assert_child_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

const SLOT_COUNT: usize = 2048;
const POOL_COUNT: usize = 16;

/// Holds many different locks, each for long enough that other threads block on it.
fn allocate_and_free(device: &Device, pools: &[Pool]) {
    device.alloc(4096).unwrap().address();
    let mut burst = Vec::new();
    for pool in pools {
        pool.take_burst(&mut burst, SLOT_COUNT);
        Pool::put_burst(&mut burst);
    }
}

fn create_pools(device: &Device) -> [Pool; POOL_COUNT] {
    let config = PoolConfig {
        slots: SLOT_COUNT,
        slot_size: 1,
        headroom: 0,
        ..PoolConfig::default()
    };
    std::array::from_fn(|_| Pool::new(device, config).unwrap())
}

#[test]
fn child_forked_during_allocations_can_use_new_device() {
    const THREAD_COUNT: usize = 24;
    if !enter_subprocess() {
        return;
    }
    let device = Device::open(Selector::Cpu).unwrap();
    let parent_pools = create_pools(&device);
    let is_done = AtomicBool::new(false);
    let run_child = |inherited_packet| {
        assert_eq!(device.alloc(1).unwrap_err(), Error::Forked);
        assert!(parent_pools[0].take().is_none() && parent_pools[0].available() == 0);
        drop(inherited_packet);
        let device = Device::open(Selector::Cpu).unwrap();
        let pools = create_pools(&device);
        thread::scope(|scope| {
            for _ in 0..THREAD_COUNT {
                scope.spawn(|| (0..3).for_each(|_| allocate_and_free(&device, &pools)));
            }
        });
    };
    let mut inherited_packet = parent_pools[0].take();
    let started = std::sync::Barrier::new(THREAD_COUNT + 1);
    let children: Vec<_> = thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                // The Rust runtime holds a global lock while a thread starts.
                started.wait();
                while !is_done.load(Relaxed) {
                    allocate_and_free(&device, &parent_pools);
                }
            });
        }
        started.wait();
        let children = (0..20)
            .map(|_| fork_child(|| run_child(inherited_packet.take())))
            .collect();
        is_done.store(true, Relaxed);
        children
    });
    children.into_iter().for_each(assert_child_succeeds);
}

#[test]
fn time_while_process_is_stopped_does_not_count_towards_timeout() {
    const FLAG_TIMEOUT: Duration = Duration::from_secs(2);
    if !enter_subprocess() {
        return;
    }
    let child = fork_child(|| {
        let flag = Flag::new(&Device::open(Selector::Cpu).unwrap(), Location::Host).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                // The wait is in progress before the stop, and polls again after it.
                thread::sleep(Duration::from_millis(50));
                raise(Signal::SIGSTOP).unwrap();
                thread::sleep(Duration::from_millis(50));
                flag.set(1).unwrap();
            });
            flag.wait(1, FLAG_TIMEOUT).unwrap();
        });
    });
    let status = waitpid(child, Some(WaitPidFlag::WUNTRACED));
    assert_eq!(status, Ok(WaitStatus::Stopped(child, Signal::SIGSTOP)));
    thread::sleep(FLAG_TIMEOUT);
    kill(child, Signal::SIGCONT).unwrap();
    assert_child_succeeds(child);
}

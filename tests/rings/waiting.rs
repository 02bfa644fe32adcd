//! Parking, `Consumer::wait`, the consumer's file descriptor, and the scheduler thread.

use std::os::fd::AsFd;
use std::time::Duration;

use gpudev::{Builtin, Function, Ring};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::unistd::Pid;

use crate::common::*;

#[test]
fn idle_ring_parks_and_submit_unparks_it() {
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let mut ring = Ring::builder(&Function::builtin(&device, Builtin::Pass).unwrap())
        .build()
        .unwrap();
    let monitor = ring.0.monitor();
    for parks in 1..=3 {
        round_trip(&mut ring, vec![make_packet(&pool, &[], 0)]);
        wait_until("the ring parks", || {
            monitor.stats().parks == parks && monitor.stats().is_parked
        });
    }
    assert_eq!(ring.1.wait(Duration::from_millis(5)), Ok(false));
}

#[test]
fn fd_is_readable_when_there_is_something_to_collect() {
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let (mut producer, mut consumer) =
        Ring::builder(&Function::builtin(&device, Builtin::Pass).unwrap())
            .build()
            .unwrap();
    let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
    epoll
        .add(consumer.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, 0))
        .unwrap();
    let is_readable = |milliseconds: u16| {
        epoll
            .wait(&mut [EpollEvent::empty()], milliseconds)
            .unwrap()
            == 1
    };

    for round in 0..300 {
        if round % 100 == 0 {
            wait_until("the fd stays unreadable", || {
                consumer.collect(&mut Vec::new(), 1) == Ok(0) && !is_readable(40)
            });
        }
        producer
            .submit(&mut vec![make_packet(&pool, &[], 0)])
            .unwrap();
        let mut collected = Vec::new();
        while collected.is_empty() {
            assert!(is_readable(60_000));
            while consumer.collect(&mut collected, 8).unwrap() > 0 {}
        }
    }
    consumer.stop(TIMEOUT).unwrap();
    assert!(is_readable(60_000) && consumer.collect(&mut Vec::new(), 1).is_err() && is_readable(0));
}

#[test]
fn dropped_producer_ends_the_wait_after_its_last_packet() {
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let function = Function::builtin(&device, Builtin::Pass).unwrap();
    for delay_ms in [0, 50] {
        let (mut producer, mut consumer) = Ring::builder(&function).build().unwrap();
        producer
            .submit(&mut vec![make_packet(&pool, &[], 0)])
            .unwrap();
        assert!(!consumer.is_abandoned());
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut collected = Vec::new();
            while consumer.wait(Duration::MAX).unwrap() {
                consumer.collect(&mut collected, 32).unwrap();
            }
            sender.send((consumer, collected)).unwrap();
        });
        std::thread::sleep(Duration::from_millis(delay_ms));
        drop(producer);
        let (mut consumer, mut collected) = receiver.recv_timeout(TIMEOUT).unwrap();
        assert!(consumer.is_abandoned() && consumer.is_empty());
        assert_eq!(consumer.collect(&mut collected, 32), Ok(0));
        assert_eq!(collected.len(), 1);
    }
}

#[test]
fn dropped_producer_signals_the_fd_once() {
    let function = Function::builtin(&open_test_device(), Builtin::Pass).unwrap();
    let (producer, mut consumer) = Ring::builder(&function).build().unwrap();
    let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
    let level_triggered = EpollEvent::new(EpollFlags::EPOLLIN, 0);
    epoll.add(consumer.as_fd(), level_triggered).unwrap();
    drop(producer);
    assert_eq!(epoll.wait(&mut [EpollEvent::empty()], 60_000_u16), Ok(1));
    assert!(consumer.is_abandoned());
    wait_until("the fd stays unreadable", || {
        consumer.collect(&mut Vec::new(), 1) == Ok(0)
            && epoll.wait(&mut [EpollEvent::empty()], 40_u16) == Ok(0)
    });
}

fn find_scheduler_threads() -> Vec<Pid> {
    let tasks = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .map(Result::unwrap);
    let named = tasks.filter(|task| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "gpudev-lease\n")
    });
    named
        .map(|task| Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap()))
        .collect()
}

#[test]
fn scheduler_thread_inherits_neither_cpu_affinity_nor_signals() {
    if !enter_subprocess() {
        return;
    }
    let this_thread = Pid::from_raw(0);
    let unpinned = sched_getaffinity(this_thread).unwrap();
    let mut pinned = CpuSet::new();
    pinned.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(this_thread, &pinned).unwrap();

    let device = open_test_device();
    let pool = create_pool(&device, 1);
    for builtin in [Builtin::Pass, Builtin::Swap] {
        round_trip(
            &mut Ring::builder(&Function::builtin(&device, builtin).unwrap())
                .build()
                .unwrap(),
            vec![make_packet(&pool, &[], 0)],
        );
    }
    let [scheduler_thread] = find_scheduler_threads()[..] else {
        panic!("expected exactly one scheduler thread")
    };
    let allowed = sched_getaffinity(scheduler_thread).unwrap();
    assert!(
        (0..CpuSet::count())
            .all(|core| allowed.is_set(core) == Ok(true) || unpinned.is_set(core) == Ok(false))
    );
    let status =
        std::fs::read_to_string(format!("/proc/self/task/{scheduler_thread}/status")).unwrap();
    let blocked = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigBlk:\t")?, 16).ok())
        .unwrap();
    assert_ne!(
        blocked & 1 << (libc::SIGINT - 1),
        0,
        "the scheduler thread must block SIGINT"
    );
    drop(device);
    wait_until("the thread exits after its device is dropped", || {
        find_scheduler_threads().is_empty()
    });
}

#[test]
fn edge_triggered_epoll_misses_no_wakeup() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let mut ring = Ring::builder(&Function::builtin(&device, Builtin::Pass).unwrap())
        .build()
        .unwrap();
    let mut burst = round_trip(&mut ring, vec![make_packet(&pool, &[], 0)]);
    let (mut producer, mut consumer) = ring;
    // On one core, the woken consumer often runs before the scheduler has finished notifying it.
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    for thread in find_scheduler_threads()
        .into_iter()
        .chain([Pid::from_raw(0)])
    {
        sched_setaffinity(thread, &core).unwrap();
    }
    let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
    let edge_triggered = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
    epoll.add(consumer.as_fd(), edge_triggered).unwrap();

    for round in 0..500 {
        producer.submit(&mut burst).unwrap();
        while burst.is_empty() {
            let events = epoll.wait(&mut [EpollEvent::empty()], 10_000_u16);
            assert_eq!(events, Ok(1), "round {round}");
            while consumer.collect(&mut burst, 8).unwrap() > 0 {}
        }
    }
}

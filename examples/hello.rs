//! Passes one packet through a ring on a device. Usage: hello [cpu|N]
use gpudev::{Builtin, Device, Function, Pool, PoolConfig, Ring};

fn main() -> gpudev::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("cpu".into());
    let device = Device::open(name.parse()?)?;
    let pool = Pool::new(&device, PoolConfig::default())?;
    let swap = Function::builtin(&device, Builtin::Swap)?;
    let (mut producer, mut consumer) = Ring::builder(&swap).build()?;

    let mut burst = Vec::from_iter(pool.take());
    burst[0].set_len(14)?;
    burst[0].write(0, b"world hello !\n")?; // Two "MAC addresses" and an EtherType.
    producer.submit(&mut burst)?;
    consumer.wait(std::time::Duration::from_secs(5))?;
    consumer.collect(&mut burst, 32)?;
    assert_eq!(burst[0].data(), Some(&b"hello world !\n"[..]));
    Ok(())
}

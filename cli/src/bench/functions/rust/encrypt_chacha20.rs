// ptx: cli/src/bench/functions/rust/encrypt_chacha20.ptx
//! Encrypts the packet in place with ChaCha20 (RFC 8439). The state holds the key and the nonce.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

#[repr(C)]
pub struct CipherKey {
    pub key: [u32; 8],
    pub nonce: [u32; 3],
}

#[inline]
fn apply_quarter_round(x: &mut [u32; 16], a: usize, b: usize, c: usize, d: usize) {
    x[a] = x[a].wrapping_add(x[b]);
    x[d] = (x[d] ^ x[a]).rotate_left(16);
    x[c] = x[c].wrapping_add(x[d]);
    x[b] = (x[b] ^ x[c]).rotate_left(12);
    x[a] = x[a].wrapping_add(x[b]);
    x[d] = (x[d] ^ x[a]).rotate_left(8);
    x[c] = x[c].wrapping_add(x[d]);
    x[b] = (x[b] ^ x[c]).rotate_left(7);
}

#[allow(unsafe_code)]
pub fn encrypt_chacha20(packet: &mut Packet) -> Verdict {
    // SAFETY: the benchmark publishes a buffer with the size and layout of `CipherKey`.
    let Some(cipher) = (unsafe { packet.state::<CipherKey>() }) else {
        return Verdict::Failed;
    };
    let mut input = [0; 16];
    input[..4].copy_from_slice(&[0x6170_7865, 0x3320_646e, 0x7962_2d32, 0x6b20_6574]);
    input[4..12].copy_from_slice(&cipher.key);
    input[13..].copy_from_slice(&cipher.nonce);
    for block in packet.data_mut().chunks_mut(64) {
        let mut x = input;
        for _ in 0..10 {
            apply_quarter_round(&mut x, 0, 4, 8, 12);
            apply_quarter_round(&mut x, 1, 5, 9, 13);
            apply_quarter_round(&mut x, 2, 6, 10, 14);
            apply_quarter_round(&mut x, 3, 7, 11, 15);
            apply_quarter_round(&mut x, 0, 5, 10, 15);
            apply_quarter_round(&mut x, 1, 6, 11, 12);
            apply_quarter_round(&mut x, 2, 7, 8, 13);
            apply_quarter_round(&mut x, 3, 4, 9, 14);
        }
        for i in 0..16 {
            x[i] = x[i].wrapping_add(input[i]);
        }
        for (i, byte) in block.iter_mut().enumerate() {
            *byte ^= (x[i / 4] >> (i % 4 * 8)) as u8;
        }
        input[12] += 1;
    }
    Verdict::Forward
}
packet_function!(thread, encrypt_chacha20);

// Encrypts the packet in place with ChaCha20 (RFC 8439). The state holds the key and the nonce.
#include <gpudev_function.cuh>

struct CipherKey {
    unsigned key[8];
    unsigned nonce[3];
};

static __device__ unsigned rotate_left(unsigned value, int bits) {
    return value << bits | value >> (32 - bits);
}

static __device__ void apply_quarter_round(unsigned *x, int a, int b, int c, int d) {
    x[a] += x[b];
    x[d] = rotate_left(x[d] ^ x[a], 16);
    x[c] += x[d];
    x[b] = rotate_left(x[b] ^ x[c], 12);
    x[a] += x[b];
    x[d] = rotate_left(x[d] ^ x[a], 8);
    x[c] += x[d];
    x[b] = rotate_left(x[b] ^ x[c], 7);
}

GPUDEV_THREAD_FUNCTION(packet) {
    const CipherKey *cipher = packet.state<const CipherKey>();
    if (!cipher) return gpudev::Verdict::Failed;
    unsigned input[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
    for (int i = 0; i < 8; i++) input[4 + i] = cipher->key[i];
    for (int i = 0; i < 3; i++) input[13 + i] = cipher->nonce[i];
    unsigned char *data = packet.data();
    const unsigned len = packet.len();
    for (unsigned offset = 0; offset < len; offset += 64) {
        unsigned x[16];
        for (int i = 0; i < 16; i++) x[i] = input[i];
        for (int round = 0; round < 10; round++) {
            apply_quarter_round(x, 0, 4, 8, 12);
            apply_quarter_round(x, 1, 5, 9, 13);
            apply_quarter_round(x, 2, 6, 10, 14);
            apply_quarter_round(x, 3, 7, 11, 15);
            apply_quarter_round(x, 0, 5, 10, 15);
            apply_quarter_round(x, 1, 6, 11, 12);
            apply_quarter_round(x, 2, 7, 8, 13);
            apply_quarter_round(x, 3, 4, 9, 14);
        }
        for (int i = 0; i < 16; i++) x[i] += input[i];
        for (unsigned i = 0; i < 64 && offset + i < len; i++)
            data[offset + i] ^= x[i / 4] >> (i % 4 * 8);
        input[12]++;
    }
    return gpudev::Verdict::Forward;
}

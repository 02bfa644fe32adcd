// A mock network for spectrum.cpp: it generates the input samples, and checks the output spectra
// against a DFT on the CPU.
#pragma once

#include <gpudev.h>

#include <algorithm>
#include <complex>
#include <cstring>
#include <random>
#include <vector>

using Sample = std::complex<float>;

// Each batch is one transform. A packet has Ethernet, IPv4, UDP, a sequence number and samples.
constexpr size_t BATCHES = 6, PACKETS = 32, SAMPLES = 128, POINTS = PACKETS * SAMPLES;
constexpr size_t HEADER = 46, PAYLOAD = SAMPLES * sizeof(Sample);
constexpr gpudev_field SEQUENCE = {42, 4, 1};

class Traffic {
public:
    uint8_t header[HEADER] = {};

    Traffic()
    {
        header[12] = 0x08; // IPv4,
        header[14] = 0x45; // with no options,
        header[22] = 64;   // a time to live,
        header[23] = 17;   // and UDP.
    }

    // Fills empty packets from the front, and returns how many: a tenth are lost, and the rest
    // are shuffled.
    size_t generate_packets(std::vector<gpudev_packet> &packets)
    {
        std::mt19937 random;
        std::normal_distribution<float> noise;
        size_t count = 0;
        for (uint32_t number = 0; number < BATCHES * PACKETS; number++) {
            if (random() % 10 == 0)
                continue;
            Sample *samples = &signal[number * SAMPLES];
            std::generate_n(samples, SAMPLES, [&] { return Sample(noise(random), noise(random)); });
            gpudev_packet &packet = packets.at(count++);
            std::memcpy(packet.data, header, HEADER);
            std::memcpy(packet.data + SEQUENCE.offset, &number, SEQUENCE.width);
            std::memcpy(packet.data + HEADER, samples, PAYLOAD);
            packet.len = HEADER + PAYLOAD;
        }
        std::shuffle(packets.begin(), packets.begin() + count, random);
        return count;
    }

    // Checks that this is the next packet in sequence, and that its bins match the DFT of its
    // batch.
    bool verify_packet(const gpudev_packet &packet)
    {
        const uint32_t number = verified_count++;
        if (packet.verdict != GPUDEV_FORWARD || packet.len != HEADER + PAYLOAD ||
            std::memcmp(packet.data + SEQUENCE.offset, &number, SEQUENCE.width))
            return false;
        Sample bins[SAMPLES];
        std::memcpy(bins, packet.data + HEADER, PAYLOAD);
        size_t bin = number % PACKETS * SAMPLES;
        return std::all_of(bins, bins + SAMPLES, [&](Sample actual) {
            return std::abs(actual - compute_dft_bin(number / PACKETS, bin++)) < 0.01;
        });
    }

private:
    // Zeros where a packet was lost.
    std::vector<Sample> signal = std::vector<Sample>(BATCHES * POINTS);
    uint32_t verified_count = 0;

    Sample compute_dft_bin(size_t batch, size_t bin) const
    {
        const auto twiddle = std::polar(1.0, -2 * M_PI * bin / POINTS);
        std::complex<double> sum;
        for (size_t point = POINTS; point-- > 0;)
            sum = sum * twiddle + std::complex<double>(signal[batch * POINTS + point]);
        return Sample(sum);
    }
};

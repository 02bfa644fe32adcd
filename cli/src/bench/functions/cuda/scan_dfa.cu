// Scans the packet with a DFA. The result is the number of offsets at which a match ends.
#include <gpudev_function.cuh>

// State 0 is the start state, and the match states have the highest numbers.
struct Dfa {
    unsigned first_match_state;
    unsigned short transitions[1 << 16][256];
};

GPUDEV_THREAD_FUNCTION(packet) {
    const Dfa *dfa = packet.state<const Dfa>();
    if (!dfa) return gpudev::Verdict::Failed;
    const unsigned char *data = packet.data();
    unsigned state = 0, match_count = 0;
    for (unsigned i = 0; i < packet.len(); i++) {
        state = dfa->transitions[state][data[i]];
        match_count += state >= dfa->first_match_state;
    }
    packet.set_result(match_count);
    return gpudev::Verdict::Forward;
}

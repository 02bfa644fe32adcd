// Arguments, globals and segments of every kind.
typedef struct { char tag; double value; } Pair;

__global unsigned counter;
// OpenCL hides variables from the runtime unless told not to.
__attribute__((visibility("protected"))) __global int table[64] = {1, 2};
__constant float weights[15] = {1};

// Reads the hidden arguments, so the compiler lists them all.
__kernel void scale(__global float *restrict out, char key, Pair pair, short slot, ulong at)
{
    __constant int *hidden = (__constant int *)__builtin_amdgcn_implicitarg_ptr();
    out[at] = pair.value + table[key] + weights[slot] + hidden[key];
    counter++;
}

__kernel __attribute__((reqd_work_group_size(64, 2, 1)))
void segments(__global const volatile int *in, __local int *dynamic, int at)
{
    volatile __local int shared[32];
    volatile int stack[100];
    stack[at] = shared[at];
    dynamic[at] = stack[*in] + ((__constant int *)__builtin_amdgcn_implicitarg_ptr())[at];
}

__kernel void nothing(void) {}

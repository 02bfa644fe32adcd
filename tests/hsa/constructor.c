/* Device code with a global constructor, for which the compiler emits an `init` kernel. */
volatile int value;

__attribute__((constructor)) static void initialize_value(void) { value = 7; }

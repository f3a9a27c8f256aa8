/* What replay.c needs of a Cortex-M in QEMU, to which it talks by semihosting. See cortex.ld. */
extern uint8_t data_image[], data_start[], data_end[], bss_end[], stack_top[];
typedef const uint8_t *recorded;

#define STACK_LIMIT (stack_top - 2048)
#define STACK_TOP stack_top
#define RECORDED
#define RECORDED_SECTION ".rodata.packets"
#define ADDRESS(table) (table)
#define recorded_byte(address) (*(address))
#define READINGS(row) (readings + (row) * SENSED)

enum { SYS_WRITE0 = 4, SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026, INTERNAL_ERROR = 0x20024 };

static inline __attribute__((always_inline)) uint8_t *stack_pointer(void) {
    uint8_t *pointer;
    __asm__("mov %0, sp" : "=r"(pointer));
    return pointer;
}

static inline __attribute__((always_inline)) void semihost(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void power_on(void) {}

static void print(char letter) {
    static char line[80];
    static uint8_t length;
    line[length++] = letter;
    if (letter != '\n' && length < sizeof line - 1) return;
    line[length] = 0;
    length = 0;
    semihost(SYS_WRITE0, line);
}

static void power_off(void) { semihost(SYS_EXIT, (void *)APPLICATION_EXIT); }

static void on_fault(void) { semihost(SYS_EXIT, (void *)INTERNAL_ERROR); }

int main(void);

static void on_reset(void) {
    memcpy(data_start, data_image, (size_t)(data_end - data_start));
    memset(data_end, 0, (size_t)(bss_end - data_end));
    main();
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    stack_top, on_reset, on_fault, on_fault};

// What the C that `ptx.py` writes takes for granted.
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long u64;
typedef signed char s8; typedef short s16; typedef int s32; typedef long s64;
typedef unsigned __int128 u128; typedef __int128 s128;
typedef float f32; typedef double f64;

// PTX gives a register's bits whichever type each instruction names.
typedef union {
    u64 u64, pred; u32 u32; u16 u16; u8 u8;
    s64 s64; s32 s32; s16 s16; s8 s8;
    f64 f64; f32 f32;
} reg;

enum { READ, WRITE, ATOMIC, PRIVATE };

// In threads.c, and in the C library.
int emulated_thread(void), emulated_block(void), emulated_shuffle(int place, int value, int lanes);
void emulated_barrier(int place), emulated_access(const void *, int access);
void emulated_fault(const char *);
int fesetround(int);

char shared_memory[48 * 1024] __attribute__((aligned(16)));

// An access of `count` elements must be aligned to their whole size.
static void *accessed(u64 address, int size, int count, int access) {
    if (address % (size * count)) emulated_fault("an access is misaligned");
    for (int i = 0; i < count && access != PRIVATE; i++)
        emulated_access((char *)address + i * size, access);
    return (void *)address;
}

static f32 flushed(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

static f64 saturated(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

// Each nibble of the selector chooses one of eight bytes, or that byte's sign.
static u32 permuted(u64 bytes, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        s8 byte = bytes >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

static u64 ones(int count) { return count < 64 ? (1UL << count) - 1 : ~0UL; }

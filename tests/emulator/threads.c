// Runs a kernel's blocks in turn, each thread as a fibre that yields at barriers and shuffles.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#define _GNU_SOURCE
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 17, SHADOWS = 1 << 21, SEVERAL = -2 };
enum State { DONE, READY, AT_BARRIER, AT_SHUFFLE };
enum Access { READ, WRITE, ATOMIC };

static struct {
    jmp_buf context;
    enum State state;
    int32_t place, value, lanes;  // where it waits, and what it shuffles
} fibres[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler;
static void (*kernel)(const int64_t *);
static const int64_t *arguments;
static char *shared;
static int32_t thread, block, started, shared_bytes;
static int64_t now, launch_start, block_start, phase_start;  // a phase ends at each barrier
static char fault[200];

static void yield(enum State state, int32_t place) {
    fibres[thread].state = state, fibres[thread].place = place;
    if (!_setjmp(fibres[thread].context)) _longjmp(scheduler, 1);
}

static void life(void) {
    for (;;) {
        yield(DONE, 0);
        kernel(arguments);
    }
}

// What kernels call.

int32_t emulated_thread(void) { return thread; }
int32_t emulated_block(void) { return block; }
void emulated_barrier(int32_t place) { yield(AT_BARRIER, place); }

void emulated_fault(const char *text) {
    snprintf(fault, sizeof fault, "%s", text);
    yield(DONE, 0);
}

int32_t emulated_shuffle(int32_t place, int32_t value, int32_t lanes) {
    fibres[thread].value = value, fibres[thread].lanes = lanes;
    yield(AT_SHUFFLE, place);
    return fibres[thread].value;
}

// Two accesses race unless they are of one thread, or of one block with a barrier between them.
// For each address and kind of access this keeps the first time, the last, and who it was then.
static struct Shadow {
    const char *address;
    struct { int64_t first, last; int32_t thread; } seen[3];
} shadows[SHADOWS];

void emulated_access(const char *address, int32_t access) {
    if (address >= stacks[0] && address < stacks[0] + sizeof stacks) return;
    int is_shared = address >= shared && address < shared + shared_bytes;
    int64_t since = is_shared ? block_start : launch_start;
    struct Shadow *shadow = &shadows[((uint64_t)address * 0x9E3779B97F4A7C15u) >> 43];
    if (shadow->address != address) *shadow = (struct Shadow){address};
    for (int other = READ; other <= ATOMIC; other++) {
        if (shadow->seen[other].last < since || (other == access && access != WRITE)) continue;
        int same_phase = shadow->seen[other].last >= phase_start;
        if (shadow->seen[other].first < block_start)
            snprintf(fault, sizeof fault, "block %d races with an earlier one", block);
        else if (same_phase && shadow->seen[other].thread != thread)
            snprintf(fault, sizeof fault, "thread %d races with another of its block", thread);
    }
    typeof(shadow->seen[0]) *own = &shadow->seen[access];
    own->thread = own->last >= phase_start && own->thread != thread ? SEVERAL : thread;
    own->first = own->last < since ? now : own->first, own->last = now;
}

// The scheduler.

static int all_wait_alike(int first, int count) {
    for (int i = first; i < first + count; i++)
        if (fibres[i].state != fibres[first].state || fibres[i].place != fibres[first].place)
            return 0;
    return 1;
}

static void run_block(int threads) {
    block_start = phase_start = ++now;
    memset(shared, 0xFF, shared_bytes);
    for (int i = 0; i < threads; i++) fibres[i].state = READY;
    while (!fault[0]) {
        for (thread = 0; thread < threads; thread++)
            if (fibres[thread].state == READY && !_setjmp(scheduler))
                _longjmp(fibres[thread].context, 1);
        if (fault[0]) return;
        int shuffled = 0;
        for (int first = 0; first + WARP <= threads; first += WARP) {
            if (fibres[first].state != AT_SHUFFLE || !all_wait_alike(first, WARP)) continue;
            int32_t values[WARP];
            for (int i = 0; i < WARP; i++) values[i] = fibres[first + i].value;
            for (int i = 0; i < WARP; i++) {
                fibres[first + i].value = values[(i ^ fibres[first + i].lanes) % WARP];
                fibres[first + i].state = READY;
            }
            shuffled = 1;
        }
        if (shuffled) continue;
        if (!all_wait_alike(0, threads) || fibres[0].state == AT_SHUFFLE)
            snprintf(fault, sizeof fault, "not all threads reach a barrier or a shuffle");
        if (fibres[0].state == DONE) return;
        for (int i = 0; i < threads; i++) fibres[i].state = READY;
        phase_start = ++now;
    }
}

// Returns what went wrong, which is empty if nothing did.
const char *emulated_launch(void (*entry)(const int64_t *), const int64_t *words, int first_block,
                            int blocks, int threads, char *memory, int bytes) {
    for (; started < threads; started++) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = (stack_t){.ss_sp = stacks[started], .ss_size = STACK_BYTES};
        makecontext(&context, life, 0);
        thread = started;
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    kernel = entry, arguments = words, shared = memory, shared_bytes = bytes;
    fault[0] = 0, launch_start = ++now;
    for (block = first_block; block < blocks && !fault[0]; block++) run_block(threads);
    if (fault[0]) started = 0;  // some fibres are in the middle of the kernel
    return fault;
}

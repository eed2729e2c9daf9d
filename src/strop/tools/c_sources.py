"""The header and the example program of an exported model. Names from the model appear only as string literals."""

from collections.abc import Mapping
from string import Template

from strop.backends.cpu.native.standalone import UNSUPPORTED_PROCESSOR, Standalone
from strop.graph import TensorType

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}

_HEADER = Template("""\
/* A neural network, compiled for $target. Link with $name.o.
   It allocates nothing. Calls may run at once if each has its own arena and state. */
#ifndef ${NAME}_MODEL_H
#define ${NAME}_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Memory that the caller supplies, at any alignment and with any contents. */
#define ${NAME}_ARENA_BYTES ((size_t)$arena_bytes)
#define ${NAME}_STATE_BYTES ((size_t)$state_bytes)
#define ${NAME}_POOL_BYTES ((size_t)$pool_bytes)
#define ${NAME}_MAX_THREADS $threads

/* Tensors are dense and in C order. A quantized one means (code - ZERO_POINT) * SCALE. */
$tensors
enum { ${NAME}_OK = 0, ${NAME}_UNSUPPORTED_CPU = $unsupported };

/* Whether this processor has the instructions that the model needs. */
int ${name}_supported(void);

/* Gives a state its starting values. Call it before a state's first run. */
void ${name}_reset(void *state);

/* Runs the model once, and returns ${NAME}_OK or a status for ${name}_error. Outputs must not overlap
   anything. `state` may be NULL if ${NAME}_STATE_BYTES is 0. With a NULL `pool`, one thread does it all. */
int ${name}_run(void *arena, void *state, const void *const inputs[], void *const outputs[], void *pool);

/* Prepares a pool for `threads` threads, the caller of ${name}_run among them. Idle threads call `wait` on
   their own one of `semaphores`, and are woken by `post`; if these three are NULL, they spin instead. */
void ${name}_pool_init(void *pool, size_t threads, int (*wait)(void *), int (*post)(void *), void *const semaphores[]);

/* The body of worker thread 1, 2 and so on. It returns after ${name}_pool_close. */
void ${name}_pool_work(void *pool, size_t thread);
void ${name}_pool_close(void *pool);

static inline const char *${name}_error(int status) {
    switch (status) {
    case ${NAME}_OK: return "no error";
    case ${NAME}_UNSUPPORTED_CPU: return "this processor lacks the instructions of $target";
$errors    default: return "unknown status";
    }
}

#ifdef __cplusplus
}
#endif
#endif
""")

_MAIN = Template(r"""/* An example. Build it with: cc -O2 main.c $name.o -o $name$libraries
   Usage: ./$name [-n RUNS] [-t THREADS] [INPUT_FILE... [OUTPUT_FILE...]]
   The files hold raw tensors, in the model's order. Without any, the inputs are zeros. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "$name.h"

enum { INPUTS = ${NAME}_INPUTS, OUTPUTS = ${NAME}_OUTPUTS };
static const size_t input_bytes[] = {${input_bytes}0};
static const size_t output_bytes[] = {${output_bytes}0};
static void *pool;

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void *zeros(size_t size) {
    void *memory = calloc(size + 1, 1);
    if (!memory) fail("calloc", "out of memory");
    return memory;
}

static void read_tensor(const char *path, void *data, size_t size) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot be opened");
    if (fread(data, 1, size, file) != size || fgetc(file) != EOF) {
        fprintf(stderr, "%s: must hold exactly %zu bytes\n", path, size);
        exit(1);
    }
    fclose(file);
}

static void write_tensor(const char *path, const void *data, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file)) fail(path, "cannot be written");
}

#define DESCRIBE(name, type, data, count) do { \
        const type *values = (const type *)(data); \
        size_t largest = 0, size = (count); \
        printf("%s:", name); \
        for (size_t at = 0; at < size; at++) { \
            if (at < 8) printf(" %g", (double)values[at]); \
            if (values[at] > values[largest]) largest = at; \
        } \
        printf("%s (largest at %zu)\n", size > 8 ? " ..." : "", largest); \
    } while (0)

#if ${NAME}_MAX_THREADS > 1
#include <pthread.h>
#include <semaphore.h>

static pthread_t workers[${NAME}_MAX_THREADS];
static sem_t semaphores[${NAME}_MAX_THREADS];

static int wait_for(void *semaphore) {
    while (sem_wait((sem_t *)semaphore)) {}
    return 0;
}

static int post_to(void *semaphore) { return sem_post((sem_t *)semaphore); }

static void *work(void *thread) {
    ${name}_pool_work(pool, (size_t)thread);
    return NULL;
}

static void start_workers(size_t threads) {
    void *handles[${NAME}_MAX_THREADS];
    int can_sleep = 1;
    for (size_t at = 0; at < threads; at++) {
        handles[at] = &semaphores[at];
        if (sem_init(&semaphores[at], 0, 0)) can_sleep = 0;
    }
    pool = zeros(${NAME}_POOL_BYTES);
    ${name}_pool_init(pool, threads, can_sleep ? wait_for : NULL, post_to, handles);
    for (size_t at = 1; at < threads; at++)
        if (pthread_create(&workers[at], NULL, work, (void *)at)) fail("pthread_create", "failed");
}

static void stop_workers(size_t threads) {
    ${name}_pool_close(pool);
    for (size_t at = 1; at < threads; at++) pthread_join(workers[at], NULL);
}
#else
static void start_workers(size_t threads) { (void)threads; }
static void stop_workers(size_t threads) { (void)threads; }
#endif

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int main(int count, char **words) {
    long runs = 1, threads = ${NAME}_MAX_THREADS;
    for (count--, words++; count >= 2 && words[0][0] == '-'; count -= 2, words += 2) {
        if (!strcmp(words[0], "-n")) runs = atol(words[1]);
        else if (!strcmp(words[0], "-t")) threads = atol(words[1]);
        else runs = 0;
    }
    int files_fit = count == 0 || count == INPUTS || count == INPUTS + OUTPUTS;
    if (runs < 1 || threads < 1 || threads > ${NAME}_MAX_THREADS || !files_fit) {
        fprintf(stderr, "usage: [-n RUNS] [-t 1..%d] [%d input file(s) [%d output file(s)]]\n",
                ${NAME}_MAX_THREADS, INPUTS, OUTPUTS);
        return 2;
    }

    void *inputs[INPUTS + 1], *outputs[OUTPUTS + 1];
    for (int at = 0; at < INPUTS; at++) {
        inputs[at] = zeros(input_bytes[at]);
        if (count) read_tensor(words[at], inputs[at], input_bytes[at]);
    }
    for (int at = 0; at < OUTPUTS; at++) outputs[at] = zeros(output_bytes[at]);
    void *arena = zeros(${NAME}_ARENA_BYTES), *state = zeros(${NAME}_STATE_BYTES);
    ${name}_reset(state);

    start_workers((size_t)threads);
    double best = 1e30;
    for (long run = 0; run < runs; run++) {
        double start = seconds();
        int status = ${name}_run(arena, state, (const void *const *)inputs, outputs, pool);
        double taken = seconds() - start;
        if (status != ${NAME}_OK) fail("$name", ${name}_error(status));
        if (taken < best) best = taken;
    }
    stop_workers((size_t)threads);

$descriptions    if (runs > 1) printf("fastest of %ld runs: %.4f ms\n", runs, best * 1e3);
    for (int at = 0; at < OUTPUTS && count > INPUTS; at++)
        write_tensor(words[INPUTS + at], outputs[at], output_bytes[at]);
    return 0;
}
""")


def _literal(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


def _tensor_macros(prefix: str, tensors: Mapping[str, TensorType]) -> str:
    lines = [f"#define {prefix}S {len(tensors)}"]
    for index, (name, tensor) in enumerate(tensors.items()):
        facts: dict[str, object] = {
            "NAME": _literal(name),
            "TYPE": f"{_C_TYPES.get(tensor.dtype.name, f'{tensor.dtype}_t')} /* {tensor} */",
            "RANK": tensor.rank,
            "SHAPE": f"{{{', '.join(map(str, tensor.shape or (1,)))}}}",
            "COUNT": f"((size_t){tensor.size})",
            "BYTES": f"((size_t){tensor.nbytes})",
        }
        if tensor.quantization:
            facts |= {"SCALE": f"{tensor.quantization.scale:.8e}f", "ZERO_POINT": f"({tensor.quantization.zero_point})"}
        lines += [f"#define {prefix}_{index}_{fact} {value}" for fact, value in facts.items()]
    return "\n".join(lines) + "\n"


def header(
    name: str, target: str, library: Standalone, inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]
) -> str:
    upper = name.upper()
    return _HEADER.substitute(
        vars(library),
        name=name,
        NAME=upper,
        target=target,
        unsupported=UNSUPPORTED_PROCESSOR,
        tensors=f"{_tensor_macros(f'{upper}_INPUT', inputs)}\n{_tensor_macros(f'{upper}_OUTPUT', outputs)}",
        errors="".join(f"    case {n}: return {_literal(error)};\n" for n, error in enumerate(library.errors, 1)),
    )


def example(name: str, inputs: int, outputs: int, libraries: str) -> str:
    upper = name.upper()
    prefixes = [f"{upper}_OUTPUT_{index}" for index in range(outputs)]
    return _MAIN.substitute(
        name=name,
        NAME=upper,
        libraries=libraries,
        input_bytes="".join(f"{upper}_INPUT_{index}_BYTES, " for index in range(inputs)),
        output_bytes="".join(f"{prefix}_BYTES, " for prefix in prefixes),
        descriptions="".join(
            f"    DESCRIBE({prefix}_NAME, {prefix}_TYPE, outputs[{index}], {prefix}_COUNT);\n"
            for index, prefix in enumerate(prefixes)
        ),
    )

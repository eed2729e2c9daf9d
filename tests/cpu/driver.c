/* Runs one program for runners.py, under an emulator. All numbers are 64-bit words.

   In: the code, its imports (slot, name), the offsets of `strop_execute` and of the kernels, the table,
   and each base after the first. A blob is its size followed by its bytes.
   Out: the status, the step, and those bases as they are afterwards.
   Each base starts after a guard band, and ends at a page that can be neither read nor written. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 65536, BAND = 256 };

static void take(void *into, int64_t size) {
    if (fread(into, 1, size, stdin) != (size_t)size) exit(2);
}

static int64_t word(void) {
    int64_t value;
    take(&value, sizeof value);
    return value;
}

static char *blob(int64_t size) {
    int64_t rounded = (size + PAGE - 1) / PAGE * PAGE;
    char *pages = mmap(0, rounded + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + PAGE, rounded, PROT_READ | PROT_WRITE);
    take(pages + PAGE + rounded - size, size);
    return pages + PAGE + rounded - size;
}

int main(void) {
    int64_t code_size = word();
    char *code = blob(code_size);
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    for (int64_t count = word(); count; count--) {
        void **slot = (void **)(code + word());
        char *name = blob(word());
        if (!(*slot = dlsym(RTLD_DEFAULT, name))) return fprintf(stderr, "undefined symbol %s\n", name), 3;
    }
    mprotect(code, code_size, PROT_READ | PROT_EXEC);
    int64_t (*execute)(void *, void *, void *, void *, void *, int64_t) = (void *)(code + word());
    int64_t kernel_count = word();
    char *kernels[kernel_count + 1];
    for (int64_t at = 0; at < kernel_count; at++) kernels[at] = code + word();
    char *table = blob(word());
    int64_t count = word(), sizes[count], cursor[2] = {0, 0};
    char *bases[count + 1];
    bases[0] = 0;
    for (int64_t at = 0; at < count; at++) {
        sizes[at] = word();
        bases[at + 1] = blob(sizes[at]) + BAND;
    }
    int64_t status = execute(table, bases, kernels, 0, cursor, INT64_MAX);
    fwrite(&status, 8, 1, stdout);
    fwrite(cursor, 8, 1, stdout);
    for (int64_t at = 0; at < count; at++) fwrite(bases[at + 1] - BAND, 1, sizes[at], stdout);
    return 0;
}

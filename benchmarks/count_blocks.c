/* A qemu plug-in that counts how often each block of guest code runs. When the program ends, it prints
   "block ADDRESS INSTRUCTIONS RUNS" for each on standard error. The counts are exact for one thread.
   qemu's header is seldom installed, so the few functions needed are declared here. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint64_t plugin_id;
size_t qemu_plugin_tb_n_insns(const void *block);
uint64_t qemu_plugin_tb_vaddr(const void *block);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_atexit_cb(plugin_id, void (*)(plugin_id, void *), void *data);

int qemu_plugin_version = INTERFACE;

struct tally {
    uint64_t address, instructions, runs;
    struct tally *next;
};
static struct tally *tallies;

static void on_run(unsigned cpu, void *tally) { ((struct tally *)tally)->runs++; }

static void on_translation(plugin_id id, void *block) {
    struct tally *tally = malloc(sizeof *tally);
    *tally = (struct tally){qemu_plugin_tb_vaddr(block), qemu_plugin_tb_n_insns(block), 0, tallies};
    tallies = tally;
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_run, 0, tally);
}

static void on_end(plugin_id id, void *data) {
    for (struct tally *at = tallies; at; at = at->next)
        fprintf(stderr, "block %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", at->address, at->instructions, at->runs);
}

int qemu_plugin_install(plugin_id id, const void *info, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_atexit_cb(id, on_end, NULL);
    return 0;
}

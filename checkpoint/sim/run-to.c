/*
 * run-to-cp: starting a run, keeping it to its budget, and ending it
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/native.h"
#include "cp/accel/timers.h"
#include "cp/checkpoint/engine/load.h"
#include "cp/checkpoint/engine/vm.h"
#include "cp/checkpoint/replay/replay.h"
#include "cp/hw/generation.h"
#include "cp/migration/devices.h"
#include "exec/tb-flush.h"
#include "hw/core/cpu.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-events-checkpoint.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/replay.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "internal.h"

/* For patient=: no host is faster, even if each byte of a rep movs counts. */
#define PATIENT_INSTRUCTIONS_PER_NS 32
#define PATIENT_MIN_NS SCALE_MS
#define PATIENT_MAX_NS 1e17 /* so that the budget fits in an int64_t */
/*
 * After a load from KVM, the PIT's next tick is up to a whole period late.
 * qemu-lab has the same constant.
 */
#define LATE_TICK_NS (55 * SCALE_MS)
/* A guest that is awake for SPIN_NS runs more than SPIN_INSTRUCTIONS. */
#define SPIN_INSTRUCTIONS 1000
#define SPIN_NS (500 * SCALE_MS)

typedef struct Budget {
    int64_t instructions;
    int64_t ns;
    double ns_per_instruction;
} Budget;

bool cp_guest_took_input;

static struct {
    bool moved; /* the VM has left the checkpoint that it loaded or reached */
    /* RAM is this checkpoint's, but for what the dirty log has; or NULL. */
    CpManifest *ram_base;
    CpRun run;
    CpReached *result; /* NULL unless a run is in progress */
    bool ending;
    bool partway; /* the run waits for a run-to-cp that goes on with it */
    bool has_report;
    CpReport report;
    int64_t first_instruction;
    Budget budget;
    Budget until_input; /* applies until the guest has taken input */

    QEMUBH *end_bh;
    CpReached *reached;
} sim;

bool cp_sim_running(void)
{
    return sim.result;
}

static int64_t instructions(void)
{
    return cp_timers_instructions() - sim.first_instruction;
}

static void slept(int64_t ns)
{
    sim.result->idle_ns += ns;
}

/* Returns 0, for a turn's answer of how many more instructions may run. */
static int64_t stop_as(CpEnd end, const char *reason)
{
    CPUState *cpu;

    sim.ending = true;
    sim.result->end = end;
    sim.result->reason = g_strdup(reason);
    /* Stopping the VM would complete its disk requests ahead of the log. */
    if (end != CP_END_PARTWAY) {
        CPU_FOREACH(cpu) {
            cpu_pause(cpu);
        }
    }
    qemu_bh_schedule(sim.end_bh);
    return 0;
}

static int64_t replay_turn(void)
{
    int64_t allowed = cp_select_allowed(cp_replay_vcpu());

    if (cp_replay_failure()) {
        return stop_as(CP_END_FAILED, cp_replay_failure());
    }
    if (!allowed) {
        return stop_as(CP_END_PARTWAY, NULL);
    }
    if (cp_replay_at_end()) {
        return stop_as(CP_END_EXACT, NULL);
    }
    cp_replay_expect_progress();
    return allowed;
}

/* A guest that spins is in the checkpoint's state at every turn of its loop. */
static bool arrived_too_soon(void)
{
    return !cp_guest_took_input && !cp_goal_asleep() &&
           instructions() < SPIN_INSTRUCTIONS &&
           (double)sim.run.to->guest_ns - sim.run.from->guest_ns > SPIN_NS;
}

/* Without a log to play, run until the goal is met or the budget is spent. */
static int64_t search_turn(void)
{
    const Budget *budget = cp_guest_took_input ? &sim.budget : &sim.until_input;
    int64_t done = instructions();
    int64_t left = budget->instructions - (done - sim.run.repeats);
    double left_ns = budget->ns - sim.result->idle_ns -
                     done * budget->ns_per_instruction;
    double agreement = cp_goal_met();
    int64_t due;

    if (sim.run.err) {
        return stop_as(CP_END_FAILED, NULL);
    }
    if (agreement >= 0 && (cp_goal_doubtful() || arrived_too_soon())) {
        return stop_as(CP_END_BOUNDED, "a vCPU has the same registers at both "
                       "ends, so it is unknown how much that one ran");
    }
    if (agreement >= 0) {
        sim.result->has_agreement = true;
        sim.result->agreement = agreement;
        return stop_as(CP_END_MATCHED, NULL);
    }
    if (left <= 0 || left_ns < 1) {
        return stop_as(CP_END_BOUNDED, "its budget ran out");
    }
    if (all_cpu_threads_idle()) {
        due = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL,
                                         ~QEMU_TIMER_ATTR_EXTERNAL);
        if (due < 0) {
            return stop_as(CP_END_BOUNDED, "the guest sleeps with no timer");
        }
        cp_replay_skip_time(MIN(due, left_ns));
        return 0;
    }
    if (left * budget->ns_per_instruction > left_ns) {
        left = MIN(left_ns / budget->ns_per_instruction + 1, 1e18);
    }
    return left;
}

static int64_t turn(void)
{
    if (sim.ending) {
        return 0;
    }
    return replay_mode == REPLAY_MODE_PLAY ? replay_turn() : search_turn();
}

static bool waits(void)
{
    return sim.ending && sim.result->end == CP_END_PARTWAY;
}

static void run_clear(CpRun *run)
{
    cp_manifest_unref(run->from);
    cp_manifest_unref(run->to);
    qapi_free_CpMachine(run->machine);
    g_free(run->start);
    g_free(run->end);
    error_free(run->err);
    cp_store_unref(run->store);
    *run = (CpRun) {};
}

/* The guest has stopped the VM, or something has failed. */
static void judge_stop(void)
{
    const CpMachine *goal = sim.run.machine;
    RunState state = runstate_get();

    if (state != RUN_STATE_SHUTDOWN && state != RUN_STATE_GUEST_PANICKED) {
        sim.result->end = CP_END_FAILED;
    } else if (replay_mode == REPLAY_MODE_PLAY) {
        cp_replay_catch_up();
        sim.result->end = cp_replay_at_end() ? CP_END_EXACT : CP_END_FAILED;
    } else {
        sim.result->end = state == RUN_STATE_SHUTDOWN &&
                          (goal->powered_off || goal->powering_off)
                          ? CP_END_MATCHED : CP_END_BOUNDED;
    }
    if (sim.result->end == CP_END_FAILED || sim.result->end == CP_END_BOUNDED) {
        sim.result->reason = g_strdup_printf("the VM stopped in state '%s'",
                                             RunState_str(state));
    }
}

/* Save and reload the devices as the recording did, for the next run's sake. */
static bool confirm_replay(Error **errp)
{
    g_autoptr(CpSectionList) sections = NULL;
    g_autoptr(GBytes) devices = NULL;

    /* That recording lost them here, and its guest went on without. */
    if (cp_replay_is_old()) {
        cp_cpu_drop_new_fp_flags();
    }
    devices = cp_devices_save(&sections, errp);
    return devices &&
           cp_verify(sim.run.store, sim.run.from, sim.run.to, errp) &&
           cp_replay_settle(sections, devices, errp);
}

static void announce(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        cp_plugins_leave(cpu);
    }
    if (sim.has_report) {
        cp_plugins_report(sim.report == CP_REPORT_SPLIT);
    }
    cp_select_end(sim.partway);
    qapi_free_CpReached(sim.reached);
    sim.reached = QAPI_CLONE(CpReached, sim.result);
    qapi_event_send_cp_reached(sim.result);
}

static void end_run(void *unused)
{
    CpReached *result = sim.result;

    result->input = cp_guest_took_input;
    sim.partway = waits();
    if (sim.partway) {
        announce();
        return;
    }
    if (!sim.ending) {
        sim.ending = true;
        judge_stop();
    } else if (runstate_is_running()) {
        /* The stop would wait for a request that the log never completes. */
        replay_flush_events();
        vm_stop(RUN_STATE_PAUSED);
    }
    if (result->end == CP_END_EXACT) {
        confirm_replay(&sim.run.err);
    }
    if (sim.run.err) {
        result->end = CP_END_FAILED;
        g_free(result->reason);
        result->reason = g_strdup(error_get_pretty(sim.run.err));
    }
    if (cp_native_log() && result->reason &&
        strstr(result->reason, "diverged")) {
        g_autofree char *reason = result->reason;

        result->reason = g_strconcat(reason, "; record again without --native, "
                                     "which is slower", NULL);
    }
    announce();
    cp_plugins_end();
    if (result->end == CP_END_EXACT) {
        sim.ram_base = cp_manifest_ref(sim.run.to);
    }
    cp_goal_clear();
    cp_replay_open(NULL, NULL, &error_abort);
    run_clear(&sim.run);

    if (result->end == CP_END_EXACT || result->end == CP_END_MATCHED) {
        sim.moved = false;
        cp_history.parent = result->id;
    }
    cp_replay_driver = NULL;
    g_clear_pointer(&sim.result, qapi_free_CpReached);
}

/* Count from here on, for a new run or one that has stopped partway. */
static void new_result(const CpRunOptions *opts)
{
    qapi_free_CpReached(sim.result);
    sim.result = g_new0(CpReached, 1);
    sim.result->id = opts->id;
    sim.ending = sim.partway = false;
    sim.has_report = opts->has_report;
    sim.report = opts->report;
    sim.first_instruction = cp_timers_instructions();
    cp_select_begin(opts, sim.result);
}

void cp_sim_cancel(Error **errp)
{
    g_autoptr(CpManifest) from = NULL;

    GLOBAL_STATE_CODE();
    if (!sim.result) {
        error_setg(errp, "No run-to-cp is in progress");
        return;
    }
    if (sim.partway) {
        from = cp_manifest_ref(sim.run.from);
        new_result(&(CpRunOptions) { .id = sim.result->id });
    }
    if (!sim.ending || waits()) {
        sim.ending = true;
        sim.result->end = CP_END_FAILED;
        sim.result->reason = g_strdup("it was cancelled");
    }
    qemu_bh_cancel(sim.end_bh);
    end_run(NULL);
    if (from) {
        sim.ram_base = g_steal_pointer(&from);
    }
}

static void moved(void)
{
    sim.moved = true;
    g_clear_pointer(&sim.ram_base, cp_manifest_unref);
}

static void machine_was_reset(void *unused)
{
    moved();
}

static void vm_state_changed(void *opaque, bool running, RunState state)
{
    if (running) {
        moved();
    }
    if (sim.result && !sim.ending &&
        (state == RUN_STATE_SHUTDOWN || state == RUN_STATE_GUEST_PANICKED ||
         state == RUN_STATE_INTERNAL_ERROR || state == RUN_STATE_IO_ERROR ||
         state == RUN_STATE_WATCHDOG)) {
        qemu_bh_schedule(sim.end_bh);
    }
}

static void init_once(void)
{
    if (!sim.end_bh) {
        /* Nested event loops do not poll this context. */
        sim.end_bh = aio_bh_new(iohandler_get_aio_context(), end_run, NULL);
        qemu_add_vm_change_state_handler(vm_state_changed, NULL);
        qemu_register_reset(machine_was_reset, NULL);
    }
}

/* Going from one interval to another changes few pages, and little code. */
static bool sim_plan_load(CpLoad *load, Error **errp)
{
    if (sim.ram_base && cp_store_same(load->store, cp_history.store)) {
        load->ram_base = sim.ram_base;
    }
    return true;
}

/* A run can start only while the loaded VM has neither run nor been reset. */
static void sim_loaded(const CpLoad *load)
{
    g_clear_pointer(&sim.ram_base, cp_manifest_unref);
    if (cp_replay_on) {
        init_once();
        sim.moved = runstate_is_running();
    }
}

static bool check_start(int64_t from, const CpRunOptions *opts, Error **errp)
{
    if (cp_session()) {
        error_setg(errp, "Checkpointing is on; use stop-cp first");
    } else if (from == CP_NO_ID) {
        error_setg(errp, "The VM is at no checkpoint; use load-cp first");
    } else if (!cp_vm_check(errp)) {
        return false;
    } else if (!cp_replay_on || icount_enabled() != ICOUNT_PRECISE) {
        error_setg(errp, "run-to-cp needs -icount shift=N with rr=record, or "
                   "with rr=replay for an exact recording");
    } else if (!runstate_check(RUN_STATE_PAUSED) &&
               !runstate_check(RUN_STATE_PRELAUNCH)) {
        error_setg(errp, "The VM must be paused at a checkpoint; start with "
                   "-S, or use stop and load-cp");
    } else if (sim.moved) {
        error_setg(errp, "The VM has moved on from checkpoint %" PRId64 ", so "
                   "the count would be wrong; use load-cp first", from);
    } else if (opts->id <= from) {
        error_setg(errp, "Checkpoint %" PRId64 " is not later than the VM's, "
                   "which is %" PRId64, opts->id, from);
    } else if (opts->has_q_mips && !(opts->q_mips >= 0.001)) {
        error_setg(errp, "mips must be at least 0.001");
    } else if (opts->has_stop_after && replay_mode != REPLAY_MODE_PLAY) {
        error_setg(errp, "stop-after needs an exact recording, and rr=replay");
    } else {
        return true;
    }
    return false;
}

/* One for each of this VM's vCPUs, in their order. */
static CpVcpu *read_vcpus(CpRun *run, const CpManifest *manifest, Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(manifest, CP_VCPUS_MAP, errp);
    size_t size = cp_vm_cpus() * sizeof(CpVcpu);
    GBytes *data;

    if (!root) {
        return NULL;
    }
    if (root->size != size) {
        error_setg(errp, "checkpoint %" PRId64 " has another number of vCPUs",
                   manifest->id);
        return NULL;
    }
    data = cp_store_read_blob(run->store, manifest, CP_VCPUS_MAP, size, errp);
    return data ? g_bytes_unref_to_data(data, &size) : NULL;
}

static bool read_run(CpRun *run, int64_t from, int64_t to, Error **errp)
{
    run->from = cp_store_get(run->store, from, errp);
    run->to = run->from ? cp_store_get(run->store, to, errp) : NULL;
    run->machine = run->to ? cp_machine_read(run->store, run->to, errp) : NULL;
    run->end = run->machine ? read_vcpus(run, run->to, errp) : NULL;
    run->start = run->end ? read_vcpus(run, run->from, errp) : NULL;
    return run->start;
}

static bool begin_replay(CpRun *run, Error **errp)
{
    if (run->to->parent != run->from->id ||
        !cp_manifest_map(run->to, CP_REPLAY_MAP, NULL)) {
        error_setg(errp, "Checkpoint %" PRId64 " has no log that starts at "
                   "checkpoint %" PRId64 "; use rr=record to run without one",
                   run->to->id, run->from->id);
        return false;
    }
    return cp_replay_open(run->store, run->to, errp) && cp_verify_begin(errp);
}

static void set_budget(const CpRun *run, const CpRunOptions *opts)
{
    /* The store's times may be anything, so compute in double and clamp. */
    double ns = CLAMP((double)run->to->guest_ns - run->from->guest_ns,
                      PATIENT_MIN_NS, PATIENT_MAX_NS);

    sim.budget = (Budget) {
        .instructions = opts->has_max_instructions
                        ? MIN(opts->max_instructions, INT64_MAX) : INT64_MAX,
        .ns = opts->has_max_ns ? MIN(opts->max_ns, INT64_MAX) : INT64_MAX,
        .ns_per_instruction = opts->has_q_mips ? 1e3 / opts->q_mips : 0,
    };
    sim.until_input = !opts->patient ? sim.budget : (Budget) {
        .instructions = ns * PATIENT_INSTRUCTIONS_PER_NS,
        .ns = 2 * ns + LATE_TICK_NS,
    };
}

static void go_on(const CpRunOptions *opts, Error **errp)
{
    if (opts->id != sim.result->id || !cp_select_same(opts)) {
        error_setg(errp, "The run to checkpoint %" PRId64 " has stopped "
                   "partway; go on with the same id, privilege, marked and "
                   "without, or use cancel-run-to-cp", sim.result->id);
        return;
    }
    cp_plugins_begin(opts->warm_up || opts->hidden);
    new_result(opts);
    qemu_cpu_kick(first_cpu);
}

static void start_run(void *opaque)
{
    static const CpReplayDriver driver = {
        .turn = turn, .ran = cp_select_count, .slept = slept, .waits = waits
    };
    CpRequest *req = opaque;
    const CpRunOptions *opts = req->options;
    Error **errp = &req->err;
    CpRun *run = &sim.run;

    if (sim.partway) {
        go_on(opts, errp);
        return;
    }
    if (!check_start(cp_parent_id(), opts, errp)) {
        return;
    }
    g_clear_pointer(&sim.ram_base, cp_manifest_unref);
    run->store = cp_store_ref(cp_history.store);
    if (!read_run(run, cp_parent_id(), opts->id, errp) ||
        (replay_mode == REPLAY_MODE_PLAY && !begin_replay(run, errp))) {
        cp_replay_open(NULL, NULL, &error_abort);
        run_clear(run);
        return;
    }
    init_once();
    if (replay_mode == REPLAY_MODE_RECORD) {
        cp_goal_set(run, opts->rep_once);
    }
    set_budget(run, opts);
    cp_plugins_begin(opts->warm_up || opts->hidden);
    /* A search has its goal in the translated code. */
    if (replay_mode == REPLAY_MODE_RECORD) {
        tb_flush(first_cpu);
    }

    /* Until that flush, the previous run's code may have gone on counting. */
    run->repeats = 0;
    new_result(opts);
    cp_replay_driver = &driver;
    cp_guest_took_input = false;
    cp_generation_keep();
    vm_start();
}

void coroutine_fn cp_serve_run_to(CpRequest *req)
{
    cp_co_call(start_run, req);
}

static bool sim_check_vm(Error **errp)
{
    if (sim.result) {
        error_setg(errp, "run-to-cp is in progress; %s", sim.partway
                   ? "use cancel-run-to-cp" : "wait for CP_REACHED");
    }
    return !sim.result;
}

static void sim_status(CpStatus *status)
{
    status->has_instructions = sim.result;
    status->instructions = sim.result ? instructions() : 0;
    status->warming = cp_plugins_warming();
    status->has_warming = status->warming;
    status->reached = QAPI_CLONE(CpReached, sim.reached);
}

const CpListener cp_sim_listener = {
    .check_vm = sim_check_vm,
    .plan_load = sim_plan_load,
    .loaded = sim_loaded,
    .status = sim_status,
};

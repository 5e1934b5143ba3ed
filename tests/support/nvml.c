/* A stand-in for libnvidia-ml.so.1, with the calls that devledger makes. nvml.py builds and drives it.
 *
 * It answers from nvml.state, which lies beside the library and is read at nvmlInit. Each line is
 * "DEVICE FIELD VALUE". A VALUE of "!N" is the error N, "!hang" and "!crash" do just that, and a field
 * without a line is NotSupported. Device -1 is the driver; MIG device M of GPU G is 1000 * (G + 1) + M.
 *
 * Two fields may be repeated. "client LIST PID BYTES" puts a process on one of the three lists, for as long as it exists
 * in the caller's PID namespace. "work PID PERCENT FROM UNTIL EVERY LASTING" says when it works, in microseconds of the
 * wall clock. The samples, the power and the energy follow from those lines.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
enum { ARGUMENT_VERSION_MISMATCH = 25, DRIVER = -1 };

typedef void *handle;
#define HANDLE(device) ((handle)(intptr_t)((device) + 1))
#define DEVICE(handle) ((int)(intptr_t)(handle) - 1)

static struct { int device; char field[32], value[128]; } lines[4096];
static int line_count;

static FILE *open_beside(const char *name, const char *mode) {
    Dl_info library;
    char path[4096];
    dladdr((void *)open_beside, &library);
    int directory = (int)(strrchr(library.dli_fname, '/') - library.dli_fname);
    snprintf(path, sizeof path, "%.*s/%s", directory, library.dli_fname, name);
    return fopen(path, mode);
}

static int text(int device, const char *field, char *out, unsigned size) {
    for (int i = 0; i < line_count; i++) {
        const char *value = lines[i].value;
        if (lines[i].device != device || strcmp(lines[i].field, field)) continue;
        if (!strcmp(value, "!crash")) raise(SIGSEGV);
        while (!strcmp(value, "!hang")) pause();
        if (value[0] == '!') return atoi(value + 1);
        snprintf(out, size, "%s", value);
        return SUCCESS;
    }
    return NOT_SUPPORTED;
}

static int large(int device, const char *field, unsigned long long *out) {
    char value[128];
    int result = text(device, field, value, sizeof value);
    if (result == SUCCESS) *out = strtoull(value, NULL, 10);
    return result;
}

static int number(int device, const char *field, unsigned *out) {
    unsigned long long value = 0;
    int result = large(device, field, &value);
    *out = (unsigned)value;
    return result;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *state = open_beside("nvml.state", "r");
    if (!state) return DRIVER_NOT_LOADED;
    for (line_count = 0; line_count < 4096; line_count++) {
        __auto_type line = &lines[line_count];
        if (fscanf(state, "%d %31s %127[^\n]", &line->device, line->field, line->value) != 3) break;
    }
    fclose(state);
    FILE *users = open_beside("nvml.users", "a");
    if (users) {
        fprintf(users, "%d\n", getpid());
        fclose(users);
    }
    unsigned unused;
    return number(DRIVER, "init", &unused);
}

int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int result) { return "Error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(DRIVER, "version", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(DRIVER, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    unsigned unused;
    *out = HANDLE(index);
    return number(index, "handle", &unused);
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned index, handle *out) {
    unsigned unused;
    *out = HANDLE(1000 * (DEVICE(gpu) + 1) + index);
    return number(DEVICE(*out), "gpu_instance", &unused) ? NOT_FOUND : SUCCESS;
}

#define TEXT(call, field) int call(handle h, char *out, unsigned size) { return text(DEVICE(h), field, out, size); }
#define NUMBER(call, field) int call(handle h, unsigned *out) { return number(DEVICE(h), field, out); }

TEXT(nvmlDeviceGetUUID, "uuid")
TEXT(nvmlDeviceGetName, "name")
TEXT(nvmlDeviceGetSerial, "serial")
NUMBER(nvmlDeviceGetMinorNumber, "minor")
NUMBER(nvmlDeviceGetPowerManagementLimit, "power_limit")
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, "link_generation")
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "link_width")
NUMBER(nvmlDeviceGetDisplayMode, "display_mode")
NUMBER(nvmlDeviceGetPersistenceMode, "persistence_mode")
NUMBER(nvmlDeviceGetGpuInstanceId, "gpu_instance")
NUMBER(nvmlDeviceGetComputeInstanceId, "compute_instance")

/* The structure starts with its total. */
int nvmlDeviceGetBAR1MemoryInfo(handle h, unsigned long long *out) { return large(DEVICE(h), "bar1", out); }

int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *out) {
    *out = 7;
    return SUCCESS;
}

int nvmlDeviceGetMaxClockInfo(handle h, unsigned clock, unsigned *out) {
    return number(DEVICE(h), clock == 2 ? "memory_clock" : "cores_clock", out);
}

int nvmlDeviceGetMigMode(handle h, unsigned *current, unsigned *pending) {
    int result = number(DEVICE(h), "mig_mode", current);
    if (number(DEVICE(h), "pending_mig_mode", pending)) *pending = *current;
    return result;
}

int nvmlDeviceGetRemappedRows(handle h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 0;
    number(DEVICE(h), "remap_failed", failed);
    return number(DEVICE(h), "remap_pending", pending);
}

int nvmlDeviceGetTotalEccErrors(handle h, unsigned kind, unsigned counter, unsigned long long *out) {
    return large(DEVICE(h), "uncorrected_errors", out);
}

struct field { unsigned id, scope; long long time, latency; unsigned type, result; unsigned long long value; };
int nvmlDeviceGetFieldValues(handle h, int count, struct field *out) {
    for (int i = 0; i < count; i++)
        out[i].result = out[i].id == 230 ? large(DEVICE(h), "recovery_action", &out[i].value) : NOT_SUPPORTED;
    return SUCCESS;
}

/* What two GPUs have in common stands under either, as "nvlink_OTHER" and "ancestor_OTHER". */
static int of_pair(handle one, handle other, const char *what, unsigned *out) {
    char field[32];
    snprintf(field, sizeof field, "%s_%d", what, DEVICE(other));
    int result = number(DEVICE(one), field, out);
    snprintf(field, sizeof field, "%s_%d", what, DEVICE(one));
    return result == NOT_SUPPORTED ? number(DEVICE(other), field, out) : result;
}

int nvmlDeviceGetP2PStatus(handle one, handle other, unsigned capability, unsigned *out) {
    if (capability != 2) return *out = 0, SUCCESS; /* Reading and writing work over PCIe too. */
    int result = of_pair(one, other, "nvlink", out);
    return result == NOT_SUPPORTED ? (*out = 5, SUCCESS) : result;
}

int nvmlDeviceGetTopologyCommonAncestor(handle one, handle other, unsigned *out) {
    return of_pair(one, other, "ancestor", out);
}

/* Of 18 links, the first is down. */
int nvmlDeviceGetNvLinkState(handle h, unsigned link, unsigned *out) {
    int result = number(DEVICE(h), "remote_type", out);
    *out = link > 0;
    return result ? result : link < 18 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(handle h, unsigned link, unsigned *out) {
    return number(DEVICE(h), "remote_type", out);
}

struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(handle h, struct pci *out) { return text(DEVICE(h), "bus_id", out->bus_id, 32); }

/* Processes and their work. The fields "processes", "process_samples", "samples" and "energy" let a call fail. */

enum { COMPUTE, GRAPHICS, MPS, MAX_CLIENTS = 512, MAX_WORK = 512 };
enum { BUFFERED_SAMPLES = 72, SAMPLE_MICROSECONDS = 166667, PROCESS_BUFFER = 100, IDLE_WATTS = 70, WORK_WATTS = 600 };
#define NO_INSTANCE 0xFFFFFFFFu
#define RESERVED_BYTES (512ULL << 20)

struct client { unsigned list, pid; unsigned long long bytes; };
struct work { unsigned pid, percent; long long from, until, every, lasting; };

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

static int check(int device, const char *field) {
    unsigned unused;
    return number(device, field, &unused);
}

static int is_mig(int device) {
    unsigned mode = 0;
    number(device, "mig_mode", &mode);
    return mode || device >= 1000;
}

static int is_visible(unsigned pid) {
    return check(DRIVER, "lists_any_pid") == SUCCESS || kill(pid, 0) == 0 || errno != ESRCH;
}

/* A GPU's handle also gives the clients of its MIG devices. */
static int read_clients(int device, struct client *out) {
    int count = 0;
    for (int i = 0; i < line_count && count < MAX_CLIENTS; i++) {
        int is_own = lines[i].device == device || lines[i].device / 1000 == device + 1;
        if (!is_own || strcmp(lines[i].field, "client")) continue;
        sscanf(lines[i].value, "%u %u %llu", &out[count].list, &out[count].pid, &out[count].bytes);
        if (is_visible(out[count].pid)) count++;
    }
    return count;
}

/* Work without an end stops with its process. When that was is not known here, so none of it is left. */
static int read_work(int device, struct work *out) {
    int count = 0;
    for (int i = 0; i < line_count && count < MAX_WORK; i++) {
        int is_own = lines[i].device == device || lines[i].device / 1000 == device + 1;
        if (!is_own || strcmp(lines[i].field, "work")) continue;
        struct work *w = &out[count];
        sscanf(lines[i].value, "%u %u %lld %lld %lld %lld", &w->pid, &w->percent, &w->from, &w->until, &w->every, &w->lasting);
        if (w->until || is_visible(w->pid)) count++;
    }
    return count;
}

/* For how many microseconds the work has run up to a time. */
static long long worked_until(const struct work *work, long long time) {
    if (work->until && work->until < time) time = work->until;
    if (time <= work->from) return 0;
    long long rest = (time - work->from) % work->every;
    return (time - work->from) / work->every * work->lasting + (rest < work->lasting ? rest : work->lasting);
}

/* The utilisation between two times, in percent and rounded up, of one process or with a PID of 0 of all. */
static unsigned percent_between(const struct work *work, int count, unsigned pid, long long start, long long end) {
    long long sum = 0;
    for (int i = 0; i < count; i++)
        if (!pid || work[i].pid == pid) sum += work[i].percent * (worked_until(&work[i], end) - worked_until(&work[i], start));
    return (sum + end - start - 1) / (end - start);
}

static unsigned at_most_100(unsigned percent) { return percent > 100 ? 100 : percent; }

/* The driver keeps only its newest samples. This gives the number of the oldest of them that is after a time. */
static long long first_sample_after(unsigned long long time, long long newest) {
    long long first = time / SAMPLE_MICROSECONDS + 1;
    return first > newest - BUFFERED_SAMPLES ? first : newest - BUFFERED_SAMPLES + 1;
}

struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
static int list_processes(handle h, unsigned list, unsigned *size, struct process *out) {
    if (!size || (*size && !out)) return INVALID_ARGUMENT;
    int result = check(DEVICE(h), "processes");
    if (result) return result;
    struct process found = {0};
    if (number(DEVICE(h), "gpu_instance", &found.gpu_instance)) found.gpu_instance = NO_INSTANCE;
    if (number(DEVICE(h), "compute_instance", &found.compute_instance)) found.compute_instance = NO_INSTANCE;
    struct client clients[MAX_CLIENTS];
    unsigned needed = 0;
    for (int i = 0, count = read_clients(DEVICE(h), clients); i < count; i++) {
        if (clients[i].list != list) continue;
        found.pid = clients[i].pid;
        found.bytes = clients[i].bytes;
        if (needed < *size) out[needed] = found;
        needed++;
    }
    result = needed > *size ? INSUFFICIENT_SIZE : SUCCESS;
    *size = needed;
    return result;
}

#define PROCESSES(call, list) int call(handle h, unsigned *size, struct process *out) { return list_processes(h, list, size, out); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS)

struct process_sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(handle h, struct process_sample *out, unsigned *size, unsigned long long last_seen) {
    if (!size) return INVALID_ARGUMENT;
    int result = is_mig(DEVICE(h)) ? NOT_SUPPORTED : check(DEVICE(h), "process_samples");
    if (result) return result;
    if (!out || !*size) return *size = PROCESS_BUFFER, INSUFFICIENT_SIZE;
    long long newest = now() / SAMPLE_MICROSECONDS, first = first_sample_after(last_seen, newest);
    if (first > newest) return NOT_FOUND;
    struct work work[MAX_WORK];
    unsigned written = 0;
    for (int i = 0, count = read_work(DEVICE(h), work); i < count; i++) {
        long long end = newest * SAMPLE_MICROSECONDS;
        unsigned percent = percent_between(work, count, work[i].pid, (first - 1) * SAMPLE_MICROSECONDS, end);
        for (unsigned j = 0; j < written; j++)
            if (out[j].pid == work[i].pid) percent = 0;
        if (!percent) continue;
        if (written == *size) return *size = count, INSUFFICIENT_SIZE;
        out[written++] = (struct process_sample){work[i].pid, end, percent, percent / 2, 0, 0};
    }
    *size = written;
    return written ? SUCCESS : NOT_FOUND;
}

struct sample { unsigned long long time; union { unsigned number; double widest; } value; };
int nvmlDeviceGetSamples(handle h, unsigned type, unsigned long long last_seen, unsigned *value_type, unsigned *size, struct sample *out) {
    if (!size || (out && !*size)) return INVALID_ARGUMENT;
    /* Only NVML_GPU_UTILIZATION_SAMPLES, which is 1, is kept here. */
    int result = type != 1 || is_mig(DEVICE(h)) ? NOT_SUPPORTED : check(DEVICE(h), "samples");
    if (result) return result;
    *value_type = 1; /* NVML_VALUE_TYPE_UNSIGNED_INT */
    if (!out) return *size = BUFFERED_SAMPLES, SUCCESS;
    struct work work[MAX_WORK];
    int count = read_work(DEVICE(h), work);
    long long newest = now() / SAMPLE_MICROSECONDS;
    unsigned written = 0;
    for (long long i = first_sample_after(last_seen, newest); i <= newest && written < *size; i++, written++) {
        long long end = out[written].time = i * SAMPLE_MICROSECONDS;
        out[written].value.number = at_most_100(percent_between(work, count, 0, end - SAMPLE_MICROSECONDS, end));
    }
    *size = written;
    return written ? SUCCESS : NOT_FOUND;
}

/* The value of "energy" is the time at which the driver was loaded. */
int nvmlDeviceGetTotalEnergyConsumption(handle h, unsigned long long *millijoules) {
    unsigned long long loaded;
    int result = large(DEVICE(h), "energy", &loaded);
    if (result) return result;
    struct work work[MAX_WORK];
    long long time = now(), microjoules = IDLE_WATTS * (time - (long long)loaded);
    for (int i = 0, count = read_work(DEVICE(h), work); i < count; i++)
        microjoules += WORK_WATTS * at_most_100(work[i].percent) / 100 * (worked_until(&work[i], time) - worked_until(&work[i], loaded));
    *millijoules = microjoules / 1000;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(handle h, unsigned *milliwatts) {
    struct work work[MAX_WORK];
    long long time = now();
    unsigned percent = at_most_100(percent_between(work, read_work(DEVICE(h), work), 0, time - 1000000, time));
    *milliwatts = 1000 * IDLE_WATTS + 10 * WORK_WATTS * percent;
    return check(DEVICE(h), "energy");
}

struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(handle h, struct memory_v2 *out) {
    if (out->version != (sizeof *out | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
    int result = large(DEVICE(h), "memory", &out->total);
    if (result) return result;
    struct client clients[MAX_CLIENTS];
    out->used = 0; /* The lines of a process that is on several lists follow each other. */
    for (int i = 0, count = read_clients(DEVICE(h), clients); i < count; i++)
        if (clients[i].bytes != ~0ULL && !(i && clients[i - 1].pid == clients[i].pid)) out->used += clients[i].bytes;
    out->reserved = RESERVED_BYTES;
    out->free = out->total - out->reserved - out->used;
    return SUCCESS;
}

/* The first version counts what the driver has reserved as used. */
struct memory { unsigned long long total, free, used; };
int nvmlDeviceGetMemoryInfo(handle h, struct memory *out) {
    struct memory_v2 memory = {sizeof memory | 2 << 24};
    int result = nvmlDeviceGetMemoryInfo_v2(h, &memory);
    *out = (struct memory){memory.total, memory.free, memory.used + memory.reserved};
    return result;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, handle *out) {
    for (int i = 0; i < line_count; i++) {
        if (strcmp(lines[i].field, "uuid") || strcmp(lines[i].value, uuid)) continue;
        *out = HANDLE(lines[i].device);
        return check(lines[i].device < 1000 ? lines[i].device : lines[i].device / 1000 - 1, "handle");
    }
    return NOT_FOUND;
}

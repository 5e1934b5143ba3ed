/* A stand-in for libnvidia-ml.so.1, with the calls that devledger makes. nvml.py builds and drives it.
 *
 * It answers from nvml.state, which lies beside the library and is read at nvmlInit. Each line is
 * "DEVICE FIELD VALUE". A VALUE of "!N" is the error N, "!hang" and "!crash" do just that, and a field
 * without a line is NotSupported. Device -1 is the driver; MIG device M of GPU G is 1000 * (G + 1) + M.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, DRIVER = -1 };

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
/* Both memory structures start with their total. */
#define TOTAL(call, field) int call(handle h, unsigned long long *out) { return large(DEVICE(h), field, out); }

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
TOTAL(nvmlDeviceGetMemoryInfo, "memory")
TOTAL(nvmlDeviceGetBAR1MemoryInfo, "bar1")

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

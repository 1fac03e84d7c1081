#include "rig.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { MOST_RANKS = 4, PATIENCE = 120 };

const struct plugin *net;
void *context;
const char *plugin_path;
int rank, ranks;
bool is_over_tcp;

/* Stands in for NCCL's bootstrap network. */
static struct {
    pthread_barrier_t barrier;
    char handles[MOST_RANKS][HANDLE_SIZE];
} *board;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[1 << 14];

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: rank %d: %s\nThe latest warnings:\n%s", file, line, rank, condition, warnings);
    _exit(1);
}

void keep_log(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    CHECK(subsystems && file && line && !strstr(text, SECRET));
    pthread_mutex_lock(&log_lock);
    size_t used = strlen(warnings);
    if (level == LEVEL_WARN) snprintf(warnings + used, sizeof warnings - used, "%s\n", text);
    pthread_mutex_unlock(&log_lock);
}

void forget_warnings(void) {
    pthread_mutex_lock(&log_lock);
    warnings[0] = 0;
    pthread_mutex_unlock(&log_lock);
}

bool was_warned(const char *words) {
    pthread_mutex_lock(&log_lock);
    bool found = strstr(warnings, words);
    pthread_mutex_unlock(&log_lock);
    return found;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

const struct plugin *load(int version) {
    void *library = dlopen(plugin_path, RTLD_NOW | RTLD_LOCAL);
    if (!library) fail(__FILE__, __LINE__, dlerror());
    char name[32];
    snprintf(name, sizeof name, "ncclNetPlugin_v%d", version);
    const void *found = dlsym(library, name);
    CHECK(found);
    return version < 11 ? adapt(version, found) : found;
}

void run(int count, int version, int victim, void body(void)) {
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK(count <= MOST_RANKS && pthread_barrier_init(&board->barrier, &shared, count) == 0);
    net = load(version);
    pid_t pids[MOST_RANKS];
    for (ranks = count, rank = 0; rank < count; rank++) {
        if ((pids[rank] = fork())) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(PATIENCE);
        int traffic_class = -1;
        OK(net->init(&context, 1, &traffic_class, keep_log, NULL));
        body();
        OK(net->finalize(context));
        exit(0);
    }
    for (int status; count > 0; count--) {
        pid_t ended = wait(&status);
        CHECK(status == (victim >= 0 && ended == pids[victim] ? SIGKILL : 0));
    }
    munmap(board, sizeof *board);
}

void barrier(void) { pthread_barrier_wait(&board->barrier); }

struct link link_ring(void) {
    char handle[HANDLE_SIZE];
    void *listener = NULL;
    OK(net->listen(context, 0, handle, &listener));
    CHECK(listener && !memmem(handle, sizeof handle, SECRET, 8));
    if (ranks > 1) {
        memcpy(board->handles[rank], handle, sizeof handle);
        barrier();
        memcpy(handle, board->handles[(rank + 1) % ranks], sizeof handle);
        barrier();
    }
    struct link link = {0};
    while (!link.sender || !link.receiver) {
        if (!link.sender) OK(net->connect(context, 0, handle, &link.sender, NULL));
        if (!link.receiver) OK(net->accept(listener, &link.receiver, NULL));
    }
    OK(net->close_listen(listener));
    return link;
}

void unlink_ring(struct link link) {
    OK(net->close_send(link.sender));
    OK(net->close_receive(link.receiver));
}

struct memory allocate(void *connection, size_t size, int type) {
    if (is_over_tcp) type = HOST;
    struct memory memory = {.size = size, .connection = connection};
    memory.data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    CHECK(memory.data != MAP_FAILED);
    memory.view = type == CUDA ? mremap(memory.data, 0, size, MREMAP_MAYMOVE) : memory.data;
    CHECK(memory.view != MAP_FAILED);
    OK(net->reg(connection, memory.data, size, type, &memory.region));
    CHECK(type != CUDA || mprotect(memory.data, size, PROT_NONE) == 0);
    return memory;
}

void release(struct memory memory) {
    OK(net->dereg(memory.connection, memory.region));
    if (memory.view != memory.data) munmap(memory.view, memory.size);
    munmap(memory.data, memory.size);
}

static uint64_t word_at(size_t offset, unsigned seed) { return (offset + seed * 131 + 1) * 0x9e3779b97f4a7c15; }

void fill(unsigned char *bytes, size_t size, unsigned seed) {
    size_t offset = 0;
    for (; offset + 8 <= size; offset += 8) memcpy(bytes + offset, &(uint64_t){word_at(offset, seed)}, 8);
    memcpy(bytes + offset, &(uint64_t){word_at(offset, seed)}, size - offset);
}

bool holds(const unsigned char *bytes, size_t size, unsigned seed) {
    size_t offset = 0;
    for (uint64_t word; offset + 8 <= size; offset += 8) {
        memcpy(&word, bytes + offset, 8);
        if (word != word_at(offset, seed)) return false;
    }
    return !memcmp(bytes + offset, &(uint64_t){word_at(offset, seed)}, size - offset);
}

int try_send(struct memory *memory, size_t offset, size_t size, int tag, void **request) {
    return net->send(memory->connection, memory->data + offset, size, tag, memory->region, NULL, request);
}

int try_receive(struct memory *memory, size_t offset, size_t size, void **request) {
    void *data = memory->data + offset;
    /* NCCL passes this in when it does not need the completion. */
    *request = (void *)1;
    return net->receive(memory->connection, 1, &data, &size, &(int){0}, &memory->region, NULL, request);
}

void *flush(struct memory *memory, size_t offset, int size) {
    void *data = memory->data + offset, *request = (void *)1;
    OK(net->flush(memory->connection, 1, &data, &size, &memory->region, &request));
    return request;
}

int start_send(struct memory *memory, size_t offset, size_t size, int tag, void **request) {
    int code;
    while ((code = try_send(memory, offset, size, tag, request)) == SUCCESS && !*request) {}
    return code;
}

int finish(void *request, int *sizes) {
    int code, done = 0;
    while ((code = net->test(request, &done, sizes)) == SUCCESS && !done) {}
    return code;
}

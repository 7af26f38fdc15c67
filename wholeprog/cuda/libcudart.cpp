// The native half of our libcudart. Each function sends its arguments to the `wholeprog exec` that started
// the program, and returns the answer. Only a launch like one that it has accepted is posted instead, as
// mailbox.py explains. library.py appends one line for each function of the API.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <mutex>
#include <new>
#include <type_traits>

// What nvcc's generated host code calls, as crt/host_runtime.h and crt/device_functions.h declare it.
extern "C" {
void **__cudaRegisterFatBinary(void *);
void __cudaRegisterFatBinaryEnd(void **);
void __cudaUnregisterFatBinary(void **);
void __cudaRegisterFunction(void **, const char *, char *, const char *);
void __cudaRegisterVar(void **, char *, char *, const char *);
void __cudaRegisterManagedVar(void **, void **, char *, const char *);
char __cudaInitModule(void **);
cudaError_t __cudaGetKernel(cudaKernel_t *, const void *);
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void **, size_t, cudaStream_t);
cudaError_t cudaProfilerStart();
cudaError_t cudaProfilerStop();
}

namespace {

// These layouts are read by server.py, host.py and mailbox.py.
struct Request {
  uint32_t call, flags;
  uint64_t posted, epoch;
  void *frames[FRAMES];  // the caller's return addresses, for reports
  uint64_t arguments[16];
};

struct Permit {
  uint64_t number, parameter_count;  // the number is 0 if none was given
  struct {
    uint8_t offset, size;
  } parameters[LETTER_PARAMETERS];
};

struct Letter {
  uint64_t permit;
  const void *site;
  char arguments[LETTER_ARGUMENT_BYTES];
};

struct Mailbox {
  uint64_t posted;
  Letter letters[LETTERS];
} mailbox;

// A reply is the call's result, or else a function that this thread must run first.
struct Reply {
  uint64_t (*function)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
  uint64_t values[6];
  Permit permit;
};

struct Greeting {
  int64_t first_process, shared_file, properties_bytes;
  void *mailbox, *mmap, *munmap, *madvise, *malloc, *lookup, *print, *start_attendant;
};

int first_process, shared_file = -1;  // a forked child inherits the first process's registrations
bool connected;
pthread_key_t closer;
pthread_once_t once = PTHREAD_ONCE_INIT;
__thread int connection = -1;
__thread bool is_attendant;

// All of a launch but its arguments. It has no padding, so its bytes can be compared.
struct Launch {
  const void *function, *site;
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
  size_t flags;
};

// A thread's permits, which last as long as their epoch is the process's.
constexpr size_t MOST_PERMITS = 1024;
struct Permits {
  uint64_t epoch;
  size_t count, next;
  Launch launches[MOST_PERMITS];
  Permit permits[MOST_PERMITS];
};

std::mutex posting;  // guards the mailbox and these two
uint64_t collected, epoch = 1;
__thread Permits *held;

uint64_t exchange(uint32_t call, uint32_t flags, const uint64_t *arguments, size_t count,
                  const Launch *launch = nullptr);

[[noreturn]] void give_up(const char *why) {
  fprintf(stderr, "wholeprog: %s\n", why);
  _exit(1);
}

void *lookup(const char *name) { return dlsym(RTLD_DEFAULT, name); }

// A kernel's printf joins the program's own buffered output, as it does under CUDA.
size_t print(char *text, size_t size) {
  size_t written = fwrite(text, 1, size, stdout);
  free(text);
  return written;
}

// The attendant is the thread that runs the program's host functions. It takes none of its signals.
int start_attendant() {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  auto attend = [](void *) { return (void *)exchange(ATTEND, 0, nullptr, 0); };
  int failed = pthread_create(&thread, nullptr, attend, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return failed;
}

void disconnect() {
  close(connection);
  connection = -1;
  free(held);
  held = nullptr;
}

void start() {
  first_process = getpid();
  shared_file = memfd_create("wholeprog", MFD_CLOEXEC);
  pthread_key_create(&closer, [](void *) { disconnect(); });
  pthread_atfork(nullptr, nullptr, [] {
    disconnect();
    connected = false;
    new (&posting) std::mutex;  // another thread may have held it
    mailbox.posted = collected = 0;
    shared_file = memfd_create("wholeprog", MFD_CLOEXEC);
  });
}

void transmit(int link, const void *message, size_t size) {
  while (send(link, message, size, MSG_NOSIGNAL) < 0)
    if (errno != EINTR) give_up("the `wholeprog exec` that served this program has gone");
}

// Each thread has a connection of its own, so one that waits holds up no other.
void connect_thread() {
  pthread_once(&once, start);
  const char *name = getenv(SOCKET_VARIABLE);
  if (!name) give_up("this libcudart works only under `wholeprog exec`");
  sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path + 1, name, sizeof address.sun_path - 2);
  connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  while (connect(connection, (sockaddr *)&address, offsetof(sockaddr_un, sun_path) + 1 + strlen(name)))
    if (errno != EINTR) give_up("the `wholeprog exec` that served this program cannot be reached");
  pthread_setspecific(closer, &connection);
  connected = true;
  Greeting greeting = {first_process, shared_file, sizeof(cudaDeviceProp), &mailbox, (void *)mmap,
                       (void *)munmap, (void *)madvise, (void *)malloc, (void *)lookup, (void *)print,
                       (void *)start_attendant};
  transmit(connection, &greeting, sizeof greeting);
}

// The search starts after the last permit that was found, which in a loop is where it ends.
const Permit *permit_for(const Launch &launch) {
  for (size_t tried = 0; held && held->epoch == epoch && tried < held->count; ++tried) {
    size_t at = held->next++ % held->count;
    if (!memcmp(&held->launches[at], &launch, sizeof launch)) return &held->permits[at];
  }
  return nullptr;
}

// Permits end both before and after any call but a launch, so that none is given and used in between.
void begin_call(Request &request, const Launch *launch) {
  std::lock_guard lock(posting);
  if (launch && permit_for(*launch))
    request.flags |= HAS_PERMIT;  // the ring is full
  else if (!launch || (held && held->epoch == epoch && held->count == MOST_PERMITS))
    ++epoch;
  request.posted = mailbox.posted, request.epoch = epoch;
}

void end_call(const Request &request, const Launch *launch, const Permit &permit, bool failed) {
  std::lock_guard lock(posting);
  if (request.posted > collected) collected = request.posted;
  epoch += !launch || failed;
  if (!permit.number || request.epoch != epoch) return;
  if (!held && !(held = (Permits *)calloc(1, sizeof *held))) return;
  if (held->epoch != epoch) held->epoch = epoch, held->count = 0;
  held->launches[held->count] = *launch, held->permits[held->count++] = permit;
}

uint64_t exchange(uint32_t call, uint32_t flags, const uint64_t *arguments, size_t count, const Launch *launch) {
  int saved_errno = errno;
  if (connection < 0) connect_thread();
  Request request = {call, flags | (is_attendant ? IN_HOST_FUNCTION : 0)};
  backtrace(request.frames, FRAMES);
  memcpy(request.arguments, arguments, 8 * count);
  begin_call(request, launch);
  int link = connection;
  transmit(link, &request, offsetof(Request, arguments) + 8 * count);
  if (call == ATTEND) is_attendant = true, connection = -1;  // a host function's own calls connect anew
  for (;;) {
    Reply reply = {};
    ssize_t received = recv(link, &reply, sizeof reply, 0);
    if (received < 0 && errno == EINTR) continue;
    if (received < (ssize_t)offsetof(Reply, permit))
      give_up("the `wholeprog exec` that served this program has gone");
    uint64_t *values = reply.values;
    if (!reply.function) {
      end_call(request, launch, reply.permit, values[0]);
      return errno = saved_errno, values[0];
    }
    uint64_t result = reply.function(values[0], values[1], values[2], values[3], values[4], values[5]);
    transmit(link, &result, sizeof result);
  }
}

bool post(const Launch &launch, void **arguments) {
  std::lock_guard lock(posting);
  const Permit *permit = mailbox.posted - collected < LETTERS ? permit_for(launch) : nullptr;
  if (!permit) return false;
  Letter &letter = mailbox.letters[mailbox.posted % LETTERS] = {permit->number, launch.site};
  for (size_t each = 0; each < permit->parameter_count; ++each) {
    if (!arguments || !arguments[each]) return false;
    memcpy(letter.arguments + permit->parameters[each].offset, arguments[each], permit->parameters[each].size);
  }
  __atomic_store_n(&mailbox.posted, mailbox.posted + 1, __ATOMIC_RELEASE);
  return true;
}

__attribute__((destructor)) void finish() {
  if (connected) exchange(FINISH, 0, nullptr, 0);
}

// A number is widened to a word, and a struct takes as many words as it needs.
template <class T>
uint64_t *put(uint64_t *at, T value) {
  if constexpr (std::is_class_v<T>)
    memcpy(at, &value, sizeof value);
  else
    *at = (uint64_t)value;
  return at + (sizeof value + 7) / 8;
}

// The types come from NVIDIA's own declaration, and `words` from the Python function that answers.
template <int words, class Function>
struct Forward;

template <int words, class Result, class... Arguments>
struct Forward<words, Result(Arguments...)> {
  static_assert(words == (0 + ... + ((sizeof(Arguments) + 7) / 8)), "Python expects other arguments");

  template <int call, int flags>
  static Result function(Arguments... arguments) {
    uint64_t packed[words + 1] = {}, *at = packed;
    ((at = put(at, arguments)), ...);
    return (Result)exchange(call, flags, packed, words);
  }
};

cudaError_t post_or_call(uint32_t call, const Launch &launch, void **arguments) {
  if (post(launch, arguments)) return cudaSuccess;
  uint64_t packed[8] = {}, *at = put(put(put(packed, launch.function), launch.grid), launch.block);
  at = put(put(put(at, arguments), launch.shared), launch.stream);
  return (cudaError_t)exchange(call, launch.flags, packed, at - packed, &launch);
}

__thread const void *configured_at;  // where the <<<...>>> stands that a stub of nvcc's is launching

template <int call, int flags>
cudaError_t launch_configured(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                              cudaStream_t stream) {
  return post_or_call(call, {kernel, configured_at, grid, block, shared, stream, flags}, arguments);
}

template <int call, int flags>
cudaError_t launch_named(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                         cudaStream_t stream) {
  return post_or_call(call, {kernel, __builtin_return_address(0), grid, block, shared, stream, flags}, arguments);
}

// A permit is given only to a thread with no error, and any call that fails ends it.
template <int call, int flags>
cudaError_t last_error() {
  if (std::lock_guard lock(posting); held && held->epoch == epoch) return cudaSuccess;
  return (cudaError_t)exchange(call, flags, nullptr, 0);
}

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
  const void *site;
};

// A launch's arguments are evaluated after its <<<...>>>, and may launch kernels themselves.
constexpr int DEEPEST = 64;
thread_local Configuration configurations[DEEPEST];
__thread int depth;

}  // namespace

// Only an indirect function lets a template's instance be exported under a name of our choice.
#define EXPORT(symbol, ...)                                                                                \
  extern "C" __attribute__((visibility("hidden"))) void *resolve_##symbol() { return (void *)&__VA_ARGS__; } \
  void export_##symbol() __asm__(#symbol) __attribute__((ifunc("resolve_" #symbol)));

#define REFUSE(symbol)                    \
  int export_##symbol() __asm__(#symbol); \
  int export_##symbol() { return refuse(#symbol); }

static int refuse(const char *name) { return exchange(REFUSAL, 0, (uint64_t *)&name, 1); }

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  if (depth == DEEPEST) give_up("launches are nested too deeply in each other's arguments");
  configurations[depth++] = {grid, block, shared, stream, __builtin_return_address(0)};
  return 0;
}

extern "C" cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
  if (!depth) return cudaErrorMissingConfiguration;
  Configuration &top = configurations[--depth];
  *grid = top.grid, *block = top.block, *shared = top.shared, *(cudaStream_t *)stream = top.stream;
  configured_at = top.site;
  return cudaSuccess;
}

cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w, cudaChannelFormatKind kind) {
  return {x, y, z, w, kind};
}

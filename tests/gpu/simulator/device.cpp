// CUDA devices for a CPU-only build of PyTorch. Their memory is the host's, at addresses that the
// host cannot follow, and their kernels are the CPU's. They refuse what CUDA refuses.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/hash.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <deque>
#include <map>
#include <set>

namespace {
using at::Tensor;
using namespace c10;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr auto KEY = DispatchKey::CUDA;
constexpr int MOST_DEVICES = 16;
constexpr uintptr_t TAG = uintptr_t(1) << 54;  // no process has memory at such an address
constexpr int POISON = 0xFF;                   // NaN in every floating type
constexpr size_t CAPACITY = size_t(80) << 30;  // reported, but not enforced

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}
// Shared state is never destroyed, since tensors die after static destructors have run.
auto& mutex = *new std::recursive_mutex;
const DeviceIndex devices = std::min(setting("SIMGPU_COUNT", 4), MOST_DEVICES);
thread_local DeviceIndex current = 0;  // as under CUDA, a new thread starts on device 0
thread_local StreamId streams[MOST_DEVICES] = {};

DeviceIndex checked(DeviceIndex index) {
  TORCH_CHECK(index < devices, "CUDA error: invalid device ordinal ", int(index));
  return index < 0 ? current : index;
}

// ---- Memory ----

void* untagged(const void* address) { return (void*)(uintptr_t(address) & ~TAG); }
auto* stats = new CachingDeviceAllocator::DeviceStats[MOST_DEVICES];
auto& pinned = *new std::map<const char*, size_t>;

// Since the process began. `Counts` in __init__.py has the same fields.
struct Counts {
  std::atomic<int64_t> uploads, uploaded_bytes, blocking_uploads, default_stream_copies, pinned_allocations, pinned_bytes;
} counts;

struct Block {
  std::shared_ptr<void> memory;  // shared with host aliases, which gloo may hold for a while
  size_t size;
  DeviceIndex index;
  static void free(void* context) {
    Lock lock(mutex);
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    stats[block->index].allocated_bytes[0].decrease(block->size);
  }
};

struct Memory final : DeviceAllocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(kCUDA, current)};
    void* data = std::memset(alloc_cpu(size), POISON, size);
    Lock lock(mutex);
    stats[current].allocated_bytes[0].increase(size);
    auto* block = new Block{{data, free_cpu}, size, current};
    return {(void*)(uintptr_t(data) | TAG), block, Block::free, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    if (size) std::memcpy(untagged(to), untagged(from), size);
  }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex i) override {
    Lock lock(mutex);
    stats[i].reserved_bytes = stats[i].active_bytes = stats[i].allocated_bytes;  // nothing is cached
    return stats[i];
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex i) override {
    return {CAPACITY - stats[checked(i)].allocated_bytes[0].current, CAPACITY};
  }
  void resetAccumulatedStats(DeviceIndex i) override { stats[i].allocated_bytes[0].reset_accumulated(); }
  void resetPeakStats(DeviceIndex i) override { stats[i].allocated_bytes[0].reset_peak(); }
}& memory = *new Memory;

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    Lock lock(mutex);
    if (data) pinned[static_cast<char*>(data)] = size;
    counts.pinned_allocations++, counts.pinned_bytes += size;
    return {data, data, free, kCPU};
  }
  static void free(void* data) {
    Lock lock(mutex);
    pinned.erase(static_cast<char*>(data));
    free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
}& pinned_memory = *new PinnedMemory;

bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(data));
  return after != pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

// Give `storage` new device memory that begins with the bytes of `from`.
void refill(const Storage& storage, size_t size, const Storage& from) {
  DeviceGuard guard(storage.device());
  DataPtr data = memory.allocate(size);
  memory.copy_data(data.get(), from.data(), from.data() ? std::min(size, from.nbytes()) : 0);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

Tensor view_on(Storage storage, const Tensor& like) {
  auto key = storage.device_type() == kCUDA ? KEY : DispatchKey::CPU;
  Tensor view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// The same bytes, as the host's.
Storage on_host(const Storage& storage) {
  auto* block = storage.data_ptr().cast_context<Block>(Block::free);
  auto* owner = new std::shared_ptr<void>(block ? block->memory : nullptr);
  DataPtr data(untagged(storage.data()), owner, [](void* p) { delete (decltype(owner))p; }, kCPU);
  return Storage({}, storage.nbytes(), std::move(data), GetCPUAllocator(), true);
}
void check_alive(const Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().data(), "CUDA error: illegal memory access, to a freed storage");
}
Tensor on_host(const Tensor& tensor) {
  check_alive(tensor);
  return view_on(tensor.is_cpu() ? tensor.storage() : on_host(tensor.storage()), tensor);
}

// ---- Copies. One that is non-blocking and pinned stays in flight until the host waits for it. ----

struct Flight {
  int64_t number;
  Tensor host, expected;  // the pinned end, and what it must hold until the copy lands
  Tensor arriving;        // for a download: what it gets then. Meanwhile it holds poison.
};
auto& flights = *new std::deque<Flight>;
int64_t issued = 0;
bool checks_copies = true;  // if not, every copy lands at once

Tensor bytes_of(const Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().clone(MemoryFormat::Contiguous).view(-1).view(kByte);
}

void land(int64_t last = INT64_MAX) {
  std::vector<Flight> landed;  // dies after the lock, since freeing a storage may need the GIL
  Lock lock(mutex);
  impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | python_ks);
  bool intact = true;
  for (; !flights.empty() && flights.front().number <= last; flights.pop_front()) {
    auto& [number, host, expected, arriving] = landed.emplace_back(flights.front());
    if (arriving.defined()) host.copy_(arriving);
    else intact &= bytes_of(host).equal(expected);
  }
  TORCH_CHECK(intact, "simgpu: pinned memory was changed before its non-blocking copy had finished");
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (source._is_zerotensor()) return target.zero_();
  Tensor from = on_host(source), to = on_host(target);
  if (!target.is_cpu() && to.numel()) counts.default_stream_copies += !streams[target.device().index()];
  if (source.is_cpu() && to.numel()) {
    counts.uploads++, counts.uploaded_bytes += to.nbytes();
    // CUDA first makes a pageable copy of a source that has gaps or another dtype.
    bool is_direct = is_pinned(from.storage().data()) && from.is_non_overlapping_and_dense() && from.dtype() == to.dtype();
    counts.blocking_uploads += !(non_blocking && is_direct);
  }
  if (!source.is_cpu() && !target.is_cpu()) return to.copy_(from), target;
  const Tensor& host = source.is_cpu() ? from : to;
  if (!non_blocking) land();
  if (!checks_copies || !non_blocking || !to.numel() || !is_pinned(host.storage().data())) return to.copy_(from), target;
  Lock lock(mutex);
  if (target.is_cpu()) {
    std::erase_if(flights, [&](auto& upload) { return !upload.arriving.defined() && upload.host.is_alias_of(to); });
    flights.push_back({++issued, to, {}, to.clone().copy_(from)});
    to.copy_(bytes_of(to).fill_(POISON).view(to.scalar_type()).view(to.sizes()));
    return target;
  }
  // The device sees its own earlier downloads, though the host does not yet.
  Tensor seen = from;
  for (auto& flight : flights) {
    if (!flight.arriving.defined() || !flight.host.is_alias_of(from)) continue;
    int64_t whole = from.storage().nbytes() / from.itemsize();
    if (seen.is_same(from)) seen = view_on(from.as_strided({whole}, {1}, 0).clone().storage(), from);
    view_on(seen.storage(), flight.host).copy_(flight.arriving);
  }
  to.copy_(seen);
  flights.push_back({++issued, from, bytes_of(seen), {}});
  return target;
}

// ---- Random numbers. The state is CUDA's, a seed and an offset, but the values are not. ----

struct Random final : GeneratorImpl {
  uint64_t state[2] = {default_rng_seed_val, 0};
  explicit Random(DeviceIndex index) : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(KEY)) {}
  // A generator for one kernel of the CPU.
  at::Generator next() {
    std::lock_guard lock(mutex_);
    return at::detail::createCPUGenerator(twang_mix64(twang_mix64(state[0]) + (state[1] += 4)));
  }
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, kByte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Random* clone_impl() const override {
    auto* twin = new Random(device().index());
    std::memcpy(twin->state, state, sizeof state);
    return twin;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = new at::Generator[MOST_DEVICES];
  Lock lock(mutex);
  auto& generator = generators[index = checked(index)];
  if (!generator.defined()) generator = at::make_generator<Random>(index);
  return generator;
}

// ---- Operators: move the arguments to the host, run the CPU's kernel, move the results back. ----

template <class Convert>
IValue mapped(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), convert));
  return list;
}

// Arguments that CUDA's kernels accept from the host.
const std::set<std::string> MAY_BE_ON_HOST = {"indices", "lengths", "batch_sizes"};
// Operators that wait for the device, since the host needs their result.
const std::set<std::string> WAITING = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"};

void run_on_host(const OperatorHandle& op, Stack* stack, const SafeKernelFunction* collective) {
  const auto& schema = op.schema();
  const auto& formals = schema.arguments();
  IValue* arguments = &*(stack->end() - formals.size());
  std::optional<Device> device;
  for (size_t i = 0; i < formals.size() && !device; i++)
    mapped(arguments[i], [&](const Tensor& t) { return t.is_cpu() || device ? t : (device = t.device(), t); });
  for (size_t i = 0; i < formals.size(); i++)
    if (arguments[i].isDevice()) device = std::exchange(arguments[i], Device(kCPU)).toDevice();
  device = Device(kCUDA, checked(device ? device->index() : -1));
  DeviceGuard guard(*device);
  impl::ExcludeDispatchKeyGuard as_given(autocast_dispatch_keyset);

  std::vector<std::pair<Tensor, Tensor>> twins;  // each device tensor, and its alias on the host
  auto random = default_generator(device->index());
  bool takes_generator = false;
  for (size_t i = 0; i < formals.size(); i++) {
    bool is_written = formals[i].alias_info() && formals[i].alias_info()->isWrite();
    if (formals[i].name() == "generator") {
      if (arguments[i].isGenerator()) random = arguments[i].toGenerator();
      TORCH_CHECK(random.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      // CUDA launches no kernel for an empty tensor, and so leaves the generator as it is.
      if (arguments[0].isTensor() && !arguments[0].toTensor().numel()) random = random.clone();
      arguments[i] = random.get<Random>()->next(), takes_generator = true;
    }
    arguments[i] = mapped(arguments[i], [&](const Tensor& tensor) {
      bool is_index = MAY_BE_ON_HOST.count(formals[i].name()) && schema.name() != "aten::embedding";
      if (tensor.is_cpu() && !collective && !is_written && (!tensor.dim() || is_index)) return tensor;
      TORCH_CHECK(tensor.device() == *device, "Expected all tensors to be on the same device, but ", schema.name(),
                  " on ", *device, " got its ", formals[i].name(), " on ", tensor.device());
      if (!formals[i].is_out() && schema.name() != "aten::resize_") check_alive(tensor);
      Storage storage;
      for (auto& [theirs, alias] : twins) {
        if (theirs.is_same(tensor)) return alias;
        if (theirs.is_alias_of(tensor)) storage = alias.storage();
      }
      twins.emplace_back(tensor, view_on(storage ? storage : on_host(tensor.storage()), tensor));
      return twins.back().second;
    });
  }

  if (WAITING.count(schema.name())) land();
  if (collective) {
    collective->callBoxed(op, DispatchKeySet(KEY), stack);
  } else if (op.hasTag(at::Tag::nondeterministic_seeded) && !takes_generator) {
    auto usual = at::detail::getDefaultCPUGenerator();  // such as dropout: lend it the device's state
    Tensor state = usual.get_state();
    usual.set_state(random.get<Random>()->next().get_state());
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    usual.set_state(state);
  } else {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  for (auto& [tensor, alias] : twins) {  // the kernel may have resized what it wrote
    if (alias.storage().nbytes() > tensor.storage().nbytes())
      refill(tensor.storage(), alias.storage().nbytes(), alias.storage());
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = mapped(*result, [&](const Tensor& made) {
      for (auto& [tensor, alias] : twins)
        if (alias.is_alias_of(made)) return alias.is_same(made) ? tensor : view_on(tensor.storage(), made);
      Storage storage({}, 0, &memory, true);
      refill(storage, made.storage().nbytes(), made.storage());
      return view_on(storage, made);
    });
}

void kernel(const OperatorHandle& op, Stack* stack) { run_on_host(op, stack, nullptr); }

// The CPU's kernels for views touch no values, so they serve any device as they are.
void metadata_kernel(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// torch's own kernel finds the group's backend for this device, which is a gloo in disguise.
struct Collective final : OperatorKernel {
  SafeKernelFunction original;
  explicit Collective(const OperatorHandle& op) : original(op.getComputedKernelForDispatchKey(KEY)) {}
  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    // Only the check is in Python: to enter gloo with the GIL held can deadlock with its threads.
    static auto check = Dispatcher::singleton().findSchemaOrThrow("simgpu::check_collective", "");
    auto arguments = stack->end() - op.schema().arguments().size();
    List<Tensor> tensors;
    for (auto argument = arguments; argument != stack->end(); ++argument)
      mapped(*argument, [&](const Tensor& t) { return tensors.push_back(t), t; });
    Stack call{op.schema().name(), arguments[*op.schema().argumentIndexWithName("process_group")], tensors};
    check.redispatchBoxed(DispatchKeySet(KEY), &call);
    // NCCL takes any shapes of the right sizes here, and gloo only those that join along dimension 0.
    bool is_flat = op.schema().name() == "c10d::_allgather_base_" && tensors.get(0).is_contiguous() && tensors.get(1).is_contiguous();
    if (is_flat) {
      impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | python_ks);
      for (int i : {0, 1}) arguments[i] = tensors.get(i).view(-1);
    }
    run_on_host(op, stack, &original);
    if (is_flat) *(stack->end() - op.schema().returns().size()) = tensors.get(0);
  }
};

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool> pin, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &memory, DispatchKeySet(KEY), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, DispatchKeySet(KEY), dtype_or_default(dtype));
}

// ---- The runtime. All streams are one queue, and an event is a place in it. ----

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return devices; }
  Device getDevice() const override { return {kCUDA, current}; }
  Device exchangeDevice(Device d) const override { return {kCUDA, std::exchange(current, checked(d.index()))}; }
  void setDevice(Device d) const override { current = checked(d.index()); }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.has_index() ? d.index() : current; }
  Stream stream(Device d, StreamId id) const { return Stream(Stream::UNSAFE, {kCUDA, checked(d.index())}, id); }
  Stream getStream(Device d) const override { return stream(d, streams[checked(d.index())]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<StreamId> made;
    return stream(d, ++made);
  }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override { *event = (void*)(issued + 1); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const Stream&) const override { return land(), true; }
  void synchronizeEvent(void* event) const override { land(int64_t(event) - 1); }
  void synchronizeStream(const Stream&) const override { land(); }
  void synchronizeDevice(DeviceIndex) const override { land(); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return devices; }
  DeviceIndex deviceCount() const override { return devices; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void deviceSynchronize(DeviceIndex) const override { land(); }
  std::string showConfig() const override { return "  - CUDA is simulated\n"; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex i) const override { return default_generator(i); }
  at::Generator getNewGenerator(DeviceIndex i) const override { return at::make_generator<Random>(checked(i)); }
};
}  // namespace

extern "C" void resize_storage(StorageImpl* target, size_t size) {
  Storage storage(intrusive_ptr<StorageImpl>::reclaim_copy(target));
  refill(storage, size, storage);
}

extern "C" void stop_checking_copies() { land(), checks_copies = false; }

extern "C" void read_counts(void* into) { std::memcpy(into, &counts, sizeof counts); }

extern "C" void install() {
  using torch::CppFunction, torch::Library;
  struct Quiet : WarningHandler {  // about overriding the kernels of c10d
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard guard(&quiet);
  // `import torch` has settled on the hooks that say "no CUDA", so they are replaced where they lie.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  impl::registerDeviceGuard(kCUDA, new Guard);
  SetAllocator(kCUDA, &memory);
  auto* timers = c10d::TimerRegistry();  // DDP insists on one
  timers->Register(kCUDA, [timers](Device) { return timers->Create(kCPU, Device(kCPU)); });
  auto library = [](const char* space) { return new Library(Library::IMPL, space, KEY, "simgpu", 0); };
  library("_")->fallback(CppFunction::makeFromBoxedFunction<kernel>());
  (new Library(Library::DEF, "simgpu", {}, "simgpu", 0))->def("generators", [] {
    std::vector<at::Generator> all;
    for (DeviceIndex i = 0; i < devices; i++) all.push_back(default_generator(i));
    return all;
  });

  Library *aten = library("aten"), *collectives = library("c10d");
  aten->impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy);
  aten->impl("record_stream", [](Tensor&, Stream) {});
  aten->impl("set_", [](Tensor& t) -> Tensor& { return t.set_(t.new_empty({0})); });
  // A fallback loses to torch's generic decompositions, so claim each operator that the CPU has.
  for (const auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    const std::string &base = name.name, full = toString(name);
    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    bool on_cpu = op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (base.starts_with("c10d::") && op->hasKernelForDispatchKey(KEY))
      collectives->impl(full.c_str(), CppFunction::makeFromBoxedFunctor(std::make_unique<Collective>(*op)));
    else if (!base.starts_with("aten::") || op->hasKernelForDispatchKey(KEY))
      continue;
    else if (on_cpu && (is_view || base == "aten::set_" || base == "aten::is_set_to"))
      aten->impl(full.c_str(), CppFunction::makeFromBoxedFunction<metadata_kernel>());
    else if (on_cpu || full == "aten::convolution" || full == "aten::convolution_backward")
      aten->impl(full.c_str(), CppFunction::makeFromBoxedFunction<kernel>());
  }
}

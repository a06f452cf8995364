/* A call from outside: DLPack's tensors in and out. The generated tables include this file. */

#define _GNU_SOURCE

#include "host.c"
#include "machine.c"
#include "state.c"

/* The arenas that no call is using. There is no lock, so a fork cannot find one held. */
static _Atomic(Arena *) idle[MOST_THREADS];

static Arena *take_arena(void) {
  Arena *arena = NULL;
  for (int i = 0; i < MOST_THREADS && !arena; i++)
    if (idle[i]) arena = atomic_exchange(&idle[i], NULL);
  return arena;
}

static void return_arena(Arena *arena) {
  for (int i = 0; i < MOST_THREADS && arena; i++) arena = atomic_exchange(&idle[i], arena);
  free(arena);
}

static bool is_dense(const DLTensor *tensor) {
  int64_t dense = 1;
  for (int axis = tensor->ndim; tensor->strides && axis--; dense *= tensor->shape[axis])
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != dense) return false;
  return true;
}

static char *gather(char *to, const char *from, const DLTensor *tensor, int axis) {
  int64_t size = itemsize(tensor->dtype);
  if (axis == tensor->ndim) return mempcpy(to, from, size);
  for (int64_t i = 0; i < tensor->shape[axis]; i++)
    to = gather(to, from + i * tensor->strides[axis] * size, tensor, axis + 1);
  return to;
}

static Value *imported(Call *call, const Spec *spec, const DLTensor *tensor) {
  check_form(call, spec, TENSOR, tensor->dtype, tensor->ndim);
  if (tensor->device.device_type != kDLCPU) fail(call, "%s must be on the CPU", spec->what);
  if (tensor->ndim && !tensor->shape) fail(call, "the shape of %s is null", spec->what);
  check_extents(call, spec->what, tensor->ndim, tensor->shape);
  int64_t bytes = size_in_bytes(tensor->dtype, tensor->ndim, tensor->shape);
  if (bytes == MOST_BYTES) fail(call, "%s is too large", spec->what);
  if (bytes && !tensor->data) fail(call, "the data of %s is null", spec->what);
  if (!bytes) return new_tensor(call, tensor->dtype, tensor->ndim, tensor->shape);

  const char *data = (char *)tensor->data + tensor->byte_offset;
  if (is_dense(tensor)) {
    Value *view = new_value(call, TENSOR, tensor->dtype, tensor->ndim, 0);
    return borrow(with_words(view, tensor->shape), data);
  }
  Value *copy = new_tensor(call, tensor->dtype, tensor->ndim, tensor->shape);
  gather(DATA(copy), data, tensor, 0);
  return copy;
}

/* Replaces a tensor by a copy, unless nothing else can see its elements. */
static void make_own(Call *call, Value **place) {
  Value *tensor = of_kind(call, TENSOR, *place);
  if (tensor->references == 1 && !tensor->is_borrowed) return;
  Value *copy = new_tensor(call, DTYPE(tensor), tensor->count, tensor->words);
  memcpy(DATA(copy), DATA(tensor), size_in_bytes(DTYPE(tensor), tensor->count, tensor->words));
  assign(place, copy);
}

static void delete_output(DLManagedTensor *tensor) { free(tensor); }

static DLManagedTensor *exported(Value *value) {
  DLTensor *tensor = &value->managed.dl_tensor;
  tensor->device = (DLDevice){kDLCPU, 0};
  tensor->ndim = value->count;
  tensor->shape = value->words;
  tensor->strides = value->words + value->count;
  uint64_t stride = 1; /* it may wrap round if the tensor is empty */
  for (int axis = tensor->ndim; axis--; stride *= tensor->shape[axis])
    tensor->strides[axis] = stride;
  value->managed.deleter = delete_output;
  unlist(value);
  return &value->managed;
}

static const char *attempt(Call *call, State *state, const DLTensor *inputs,
                           DLManagedTensor **outputs) {
  if (setjmp(call->failure)) return message;
  const char *problem = missing_extension(call->program->extensions);
  if (problem)
    fail(call, "this was compiled for a processor with %s, which this one lacks", problem);
  if ((problem = size_pool_once())) return problem;
  Specs specs = call->program->inputs;
  if ((specs.count && !inputs) || !outputs) return "the inputs or the outputs are null";

  int parameters = call->program->routines[0].parameters;
  Value *frame = new_frame(call, new_value(call, FUNCTION, NO_DTYPE, 0, 0), parameters, NULL);
  for (int i = 0; i < specs.count; i++)
    frame->fields[i] = imported(call, &specs.items[i], &inputs[i]);
  if (state) pass_state(call, state, frame->fields, specs.count);
  Value *results = interpret(call, frame);
  int count = results->count - call->program->kept_count;
  for (int i = 0; i < results->count; i++)
    if (i < count || results->fields[i]->kind == TENSOR) make_own(call, &results->fields[i]);
  for (int i = 0; i < count; i++) outputs[i] = exported(results->fields[i]);
  if (state) update_state(call->program, state, results->fields + count);
  return NULL;
}

static const char *enter(const Program *program, State *state, const DLTensor *inputs,
                         DLManagedTensor **outputs) {
  if (program->kept_count && !state) return "the state is null";
  if (state && atomic_flag_test_and_set(&state->is_busy)) return "another call is using the state";
  Call call = {.program = program, .arena = take_arena()};
  const char *error;
  do {
    call.values.previous = call.values.next = &call.values;
    call.lacks_room = false;
    error = attempt(&call, state, inputs, outputs);
    for (Value *value = call.values.next, *next; value != &call.values; value = next) {
      next = value->next;
      free(value);
    }
  } while (state && call.lacks_room);
  return_arena(call.arena);
  if (state && !state->has_run) reset_state(program, state);
  if (state) atomic_flag_clear(&state->is_busy);
  return error;
}

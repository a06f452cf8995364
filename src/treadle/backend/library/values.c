/* The values of one call, and how a call fails.
 *
 * A failure jumps straight back to the entry. Nothing leaks, since a call lists all its values. */

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#define ALIGNMENT 256 /* as DLPack asks */
#define MOST_BYTES ((int64_t)1 << 48)

typedef struct Value {
  DLManagedTensor managed; /* `data` and `dtype` are always set; the rest, for an output */
  struct Value *previous, *next;
  int64_t references;
  int64_t number; /* of a function, its routine; of a frame, its next instruction */
  Kind kind;
  int count;
  bool is_borrowed; /* whether the elements are a weight's or the caller's */
  union {
    int64_t *words;        /* the extents, or a scalar's bits */
    struct Value **fields; /* of a tuple, or what a function has captured */
  };
} Value;

#define DATA(value) ((value)->managed.dl_tensor.data)
#define DTYPE(value) ((value)->managed.dl_tensor.dtype)

typedef struct { int64_t bytes; } Arena; /* the memory follows, at the next alignment */

typedef struct {
  const Program *program;
  Value values; /* the head of a ring */
  Arena *arena;
  jmp_buf failure;
  bool lacks_room; /* whether it has failed for want of room in the state */
  int64_t room_needed, room_held;
} Call;

static const DLDataType INT64 = {kDLInt, 64, 1}, NO_DTYPE = {0, 0, 0};
static const char *const KINDS[] = {"tensor", "shape", "scalar", "tuple", "function"};
static _Thread_local char message[2048];

__attribute__((noreturn, format(printf, 2, 3)))
static void fail(Call *call, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  longjmp(call->failure, 1);
}

static void *allocate(Call *call, size_t alignment, int64_t bytes) {
  void *memory;
  if (bytes >= MOST_BYTES || posix_memalign(&memory, alignment, bytes))
    fail(call, "there is not enough memory to run the model on inputs of this size");
  return memory;
}

/* One block holds the value, its words, room for as many strides, and `bytes` of elements. */
static Value *new_value(Call *call, Kind kind, DLDataType dtype, int count, int64_t bytes) {
  size_t alignment = bytes ? ALIGNMENT : sizeof(void *), words = 2 * sizeof(int64_t) * count;
  size_t head = (sizeof(Value) + words + alignment - 1) & -alignment;
  Value *value = allocate(call, alignment, head + bytes), *ring = &call->values;
  *value = (Value){.previous = ring, .next = ring->next, .references = 1, .kind = kind,
                   .count = count, .words = memset(value + 1, 0, words)};
  DATA(value) = (char *)value + head;
  DTYPE(value) = dtype;
  return ring->next = ring->next->previous = value;
}

static Value *with_words(Value *value, const int64_t *words) {
  for (int i = 0; i < value->count; i++) value->words[i] = words[i];
  return value;
}

static int64_t itemsize(DLDataType dtype) { return (dtype.bits + 7) / 8; }

/* Any size that is too large comes out as MOST_BYTES. */
static int64_t size_in_bytes(DLDataType dtype, int rank, const int64_t *extents) {
  int64_t bytes = itemsize(dtype);
  for (int axis = 0; axis < rank; axis++)
    if (__builtin_mul_overflow(bytes, extents[axis], &bytes) || bytes > MOST_BYTES)
      bytes = MOST_BYTES;
  return bytes;
}

static Value *new_tensor(Call *call, DLDataType dtype, int rank, const int64_t *extents) {
  int64_t bytes = size_in_bytes(dtype, rank, extents);
  return with_words(new_value(call, TENSOR, dtype, rank, bytes), extents);
}

static Value *borrow(Value *tensor, const void *data) {
  DATA(tensor) = (void *)data;
  tensor->is_borrowed = true;
  return tensor;
}

static Value *retain(Value *value) {
  value->references++;
  return value;
}

static void unlist(Value *value) {
  value->previous->next = value->next;
  value->next->previous = value->previous;
}

static Value *drop_reference(Value *value, Value *dead) {
  if (!value || --value->references) return dead;
  unlist(value);
  value->next = dead;
  return value;
}

/* With no recursion, since a program can nest tuples as deeply as it can call. */
static void release(Value *value) {
  for (Value *dead = drop_reference(value, NULL); (value = dead); free(value)) {
    dead = value->next;
    if (value->kind == TUPLE || value->kind == FUNCTION)
      for (int i = 0; i < value->count; i++) dead = drop_reference(value->fields[i], dead);
  }
}

typedef struct { char text[48]; } Name;

static Name dtype_name(DLDataType dtype) {
  static const char *const codes[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  Name name = {"bool"};
  int end = 4;
  if (dtype.code < kDLBool)
    end = sprintf(name.text, "%s%d", codes[dtype.code], dtype.bits);
  else if (dtype.code > kDLBool || dtype.bits != 8)
    end = sprintf(name.text, "DLPack's type %d of %d bits", dtype.code, dtype.bits);
  if (dtype.lanes != 1) sprintf(name.text + end, "x%d", dtype.lanes);
  return name;
}

static void check_form(Call *call, const Spec *spec, Kind kind, DLDataType dtype, int count) {
  if (kind != spec->kind)
    fail(call, "%s must be a %s, but is a %s", spec->what, KINDS[spec->kind], KINDS[kind]);
  /* A scalar's word is a double or an integer, whatever its width. */
  bool differs = kind == SCALAR ? (dtype.code == kDLFloat) != (spec->dtype.code == kDLFloat)
                                : memcmp(&dtype, &spec->dtype, sizeof dtype);
  if (spec->dtype.lanes && differs)
    fail(call, "%s must be %s, but is %s", spec->what, dtype_name(spec->dtype).text,
         dtype_name(dtype).text);
  if (spec->count >= 0 && count != spec->count)
    fail(call, "%s must have %d %s, but has %d", spec->what, spec->count,
         kind == TUPLE ? "fields" : "axes", count);
}

static Value *checked(Call *call, const Spec *spec, Value *value) {
  check_form(call, spec, value->kind, DTYPE(value), value->count);
  return value;
}

static void check_extents(Call *call, const char *what, int rank, const int64_t *extents) {
  for (int axis = 0; axis < rank; axis++)
    if (extents[axis] < 0)
      fail(call, "axis %d of %s has the negative extent %" PRId64, axis, what, extents[axis]);
}

/* The virtual machine: runtime/stretch.py and runtime/interpreter.py, less what needs Python. */

#include "values.c"

__attribute__((noreturn)) static void report(Call *call, const Fault *fault) {
  char text[sizeof message], *end = text;
  const int64_t *value = fault->values;
  for (const char *c = fault->message; *c && end < text + sizeof text - 24; c++) {
    if (*c == '%' && *++c == 'd') end += sprintf(end, "%" PRId64, *value++);
    else *end++ = *c;
  }
  *end = 0;
  if ((call->lacks_room = strstr(fault->message, call->program->no_room)))
    call->room_needed = fault->values[0], call->room_held = fault->values[1];
  fail(call, "%s%s%s", fault->where ? fault->where : "", fault->where ? ": " : "", text);
}

static void *arena_of(Call *call, int64_t bytes) {
  if (!call->arena || call->arena->bytes < bytes) {
    free(call->arena);
    call->arena = NULL;
    call->arena = allocate(call, ALIGNMENT, ALIGNMENT + bytes);
    call->arena->bytes = bytes;
  }
  return (char *)call->arena + ALIGNMENT;
}

static int word_count(Specs specs) {
  int count = 0;
  for (int i = 0; i < specs.count; i++) count += specs.items[i].count;
  return count;
}

static void assign(Value **place, Value *value) {
  release(*place);
  *place = value;
}

static void call_stretch(Call *call, const Instruction *step, Value **registers) {
  Stretch stretch = call->program->stretches[step->subject];
  Natives natives = call->program->natives[step->subject];
  int64_t words[1 + word_count(stretch.inputs)], planned[1 + word_count(stretch.outputs)];
  void *pointers[1 + stretch.inputs.count + stretch.outputs.count], **pointer = pointers;
  int64_t *word = words;
  Fault fault = {0};

  for (int i = 0; i < stretch.inputs.count; i++) {
    const Spec *spec = &stretch.inputs.items[i];
    Value *input = checked(call, spec, registers[step->operands.items[i]]);
    if (input->kind == SHAPE) check_extents(call, spec->what, input->count, input->words);
    if (input->kind == TENSOR) *pointer++ = DATA(input);
    for (int j = 0; j < input->count; j++) *word++ = input->words[j];
  }
  if (natives.plan(&fault, words, planned)) report(call, &fault);

  word = planned + 1;
  for (int i = 0; i < stretch.outputs.count; i++) {
    Spec spec = stretch.outputs.items[i];
    Value *output = spec.kind == TENSOR
                        ? new_tensor(call, spec.dtype, spec.count, word)
                        : with_words(new_value(call, spec.kind, spec.dtype, spec.count, 0), word);
    if (spec.kind == TENSOR) *pointer++ = DATA(output);
    assign(&registers[step->results.items[i]], output);
    word += spec.count;
  }
  if (natives.run &&
      natives.run(&fault, words, pointers, call->program->weights, arena_of(call, planned[0])))
    report(call, &fault);
}

static Value *of_kind(Call *call, Kind kind, Value *value) {
  return checked(call, &(Spec){"a value", kind, NO_DTYPE, -1}, value);
}

static bool truth(Call *call, Value *value) {
  if (value->kind == SCALAR) return value->words[0];
  checked(call, &(Spec){"a condition", TENSOR, {kDLBool, 8, 1}, -1}, value);
  if (size_in_bytes(DTYPE(value), value->count, value->words) != 1)
    fail(call, "a condition must have one element");
  return *(uint8_t *)DATA(value);
}

/* The result of an instruction that neither runs a stretch nor passes control on. */
static Value *evaluate(Call *call, const Instruction *step, Value **registers) {
  Value *operand = step->operands.count ? registers[step->operands.items[0]] : NULL, *result;
  Spec spec = step->spec;
  switch (step->op) {
    case LITERAL:
      result = with_words(new_value(call, spec.kind, spec.dtype, spec.count, 0), step->words.items);
      return spec.kind == TENSOR ? borrow(result, call->program->weights[step->subject]) : result;
    case COUNT:
      result = new_tensor(call, INT64, 0, &(int64_t){0});
      *(int64_t *)DATA(result) = call->program->counters[step->subject]++;
      return result;
    case CHECK:
      return retain(checked(call, &spec, operand));
    case PACK: /* a tuple or a closure */
      result = new_value(call, spec.kind, NO_DTYPE, step->operands.count, 0);
      result->number = step->subject;
      for (int i = 0; i < result->count; i++)
        result->fields[i] = retain(registers[step->operands.items[i]]);
      return result;
    case FIELD:
      if (step->subject >= of_kind(call, TUPLE, operand)->count)
        fail(call, "a tuple of %d has no field %" PRId64, operand->count, step->subject);
      return retain(operand->fields[step->subject]);
    case SHAPE_OF:
      result = new_value(call, SHAPE, INT64, of_kind(call, TENSOR, operand)->count, 0);
      return with_words(result, operand->words);
    case SHAPE_TO_TENSOR:
      result = new_tensor(call, INT64, 1, &(int64_t){of_kind(call, SHAPE, operand)->count});
      memcpy(DATA(result), operand->words, operand->count * sizeof(int64_t));
      return result;
    case TENSOR_TO_SHAPE:
      checked(call, &(Spec){"a vector of extents", TENSOR, INT64, 1}, operand);
      if (operand->words[0] > INT16_MAX) fail(call, "a vector of extents is too long");
      result = new_value(call, SHAPE, INT64, operand->words[0], 0);
      memcpy(result->words, DATA(operand), result->count * sizeof(int64_t));
      return result;
    default:
      return retain(operand);
  }
}

/* A frame is a tuple of a routine's registers, then its function, then the frame that waits. */
#define OWN_FUNCTION(frame) ((frame)->fields[(frame)->count - 2])
#define CALLER(frame) ((frame)->fields[(frame)->count - 1])

static Value *new_frame(Call *call, Value *function, int arguments, Value *caller) {
  const Routine *routine = &call->program->routines[of_kind(call, FUNCTION, function)->number];
  if (arguments + function->count != routine->parameters)
    fail(call, "a function of %d parameters is given %d arguments",
         routine->parameters - function->count, arguments);
  Value *frame = new_value(call, TUPLE, NO_DTYPE, routine->registers + 2, 0);
  for (int i = 0; i < function->count; i++)
    frame->fields[arguments + i] = retain(function->fields[i]);
  OWN_FUNCTION(frame) = retain(function);
  CALLER(frame) = caller ? retain(caller) : NULL;
  return frame;
}

static const Instruction *code_of(Call *call, Value *frame) {
  return call->program->routines[OWN_FUNCTION(frame)->number].code;
}

/* Runs a frame, which it releases, and all that this calls. */
static Value *interpret(Call *call, Value *frame) {
  for (int64_t depth = 0;;) {
    const Instruction *step = &code_of(call, frame)[frame->number++];
    const int64_t *operands = step->operands.items;
    Value **registers = frame->fields, *next = frame;
    switch (step->op) {
      case RUN:
        call_stretch(call, step, registers);
        break;
      case BRANCH:
      case JUMP:
        if (step->op == JUMP || !truth(call, registers[operands[0]])) frame->number = step->subject;
        break;
      case CALL:
      case TAIL_CALL:
        if (step->op == CALL && ++depth > call->program->most_depth)
          fail(call, "a function is called %" PRId64 " calls deep, with no return", depth - 1);
        next = new_frame(call, registers[operands[0]], step->operands.count - 1,
                         step->op == CALL ? frame : CALLER(frame));
        for (int i = 1; i < step->operands.count; i++)
          next->fields[i - 1] = retain(registers[operands[i]]);
        break;
      case RETURN: {
        Value *result = step->operands.count ? retain(registers[operands[0]])
                                             : new_value(call, TUPLE, NO_DTYPE, 0, 0);
        if (!depth--) return release(frame), result;
        next = retain(CALLER(frame));
        assign(&next->fields[code_of(call, next)[next->number - 1].results.items[0]], result);
        break;
      }
      default:
        assign(&registers[step->results.items[0]], evaluate(call, step, registers));
    }
    for (int i = 0; i < step->spent.count; i++) assign(&registers[step->spent.items[i]], NULL);
    if (next != frame) release(frame);
    frame = next;
  }
}

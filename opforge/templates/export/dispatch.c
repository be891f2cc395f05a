/* From a call's arguments to its launches, with no help from the driver. */
#define MOST_ARRAY_BYTES 7e13
#define WIDEST_ACCESS 16
#define REMEMBERED_OPERATIONS 64

static THREAD_LOCAL opforge_status last_status;
static THREAD_LOCAL char last_text[768];
/* The plan that each operation ran last is tried first. */
static THREAD_LOCAL int latest_plans[REMEMBERED_OPERATIONS];

static void add_text_from(const char* format, va_list values) {
  const size_t length = strlen(last_text);
  vsnprintf(last_text + length, sizeof(last_text) - length, format, values);
}

static void add_text(const char* format, ...) {
  va_list values;
  va_start(values, format);
  add_text_from(format, values);
  va_end(values);
}

static opforge_status refuse(opforge_status status, const char* format, ...) {
  va_list values;
  last_text[0] = 0;
  va_start(values, format);
  add_text_from(format, values);
  va_end(values);
  return last_status = status;
}

static void add_sizes(const char* before, const int64_t* sizes, int count) {
  add_text("%s(", before);
  for (int i = 0; i < count; ++i) add_text(i ? ", %lld" : "%lld", (long long)sizes[i]);
  add_text(")");
}

static opforge_status read_array(const struct operand* operand, const opforge_tensor* array, struct call* call, int place) {
  const char* const name = operand->name;
  if (!array->data && !array->rank) return OPFORGE_SUCCESS;
  const int type = array->type ? (int)array->type : operand->usual_type;
  if (!type) return refuse(OPFORGE_ERROR_ARGUMENT, "%s is given, and no exported call has it", name);
  if (type < 0 || type >= (int)(sizeof(type_sizes) / sizeof(type_sizes[0]))) {
    return refuse(OPFORGE_ERROR_ARGUMENT, "%s has the type %d, which does not exist", name, type);
  }
  if (array->rank < 0 || array->rank > OPFORGE_MOST_RANK) {
    return refuse(OPFORGE_ERROR_SHAPE, "%s has rank %d; it must be 0 to %d", name, array->rank, OPFORGE_MOST_RANK);
  }
  const int size = type_sizes[type];
  double bytes = size, low = 0, high = size;
  int is_empty = 0;
  for (int axis = 0; axis < array->rank; ++axis) {
    const int64_t extent = array->shape[axis];
    if (extent < 0) return refuse(OPFORGE_ERROR_SHAPE, "%s has a negative extent", name);
    is_empty |= !extent;
    if (extent < 2) continue;
    const double reach = (double)(extent - 1) * (double)array->strides[axis] * size;
    *(reach < 0 ? &low : &high) += reach;
    bytes *= (double)extent;
  }
  if (bytes > MOST_ARRAY_BYTES || high - low > MOST_ARRAY_BYTES) {
    return refuse(OPFORGE_ERROR_SHAPE, "%s has a shape or strides past the limit of 70 TB", name);
  }
  const int64_t address = (int64_t)(uintptr_t)array->data;
  if (!address && !is_empty) return refuse(OPFORGE_ERROR_NULL, "%s has a null pointer", name);
  if (address % size) return refuse(OPFORGE_ERROR_ALIGNMENT, "%s is not aligned to its elements of %d bytes", name, size);
  const int64_t with_widest = address | WIDEST_ACCESS;
  call->arrays[place] = array;
  call->types[place] = type;
  call->alignments[place] = with_widest & -with_widest;
  call->lows[place] = is_empty ? 0 : address + (int64_t)low;
  call->highs[place] = is_empty ? 0 : address + (int64_t)high;
  return OPFORGE_SUCCESS;
}

/* Rounds it to its type, which must be able to hold it. */
static int round_scalar(const struct operand* operand, double* value) {
  switch (operand->role) {
    case F16: return is_within(*value = as_f16(*value), 65504);
    case BF16: return is_within(*value = as_bf16(*value), FLT_MAX);
    case F32: return is_within(*value = as_f32(*value), FLT_MAX);
    case WHOLE: {
      const double greatest = (double)operand->greatest_whole;
      return *value >= -greatest - 1 && *value <= greatest && *value == (double)(int64_t)*value;
    }
    default: return 1;
  }
}

static opforge_status read_value(const struct operand* operand, const char* arguments, struct call* call, int place) {
  double number = UNSET, imaginary = 0;
  const char* text = NULL;
  if (operand->is_integer_field) {
    int64_t whole;
    memcpy(&whole, arguments + operand->number_offset, sizeof(whole));
    number = whole == NONE ? UNSET : (double)whole;
  } else if (operand->number_offset) {
    memcpy(&number, arguments + operand->number_offset, sizeof(number));
  }
  if (operand->imaginary_offset) memcpy(&imaginary, arguments + operand->imaginary_offset, sizeof(imaginary));
  if (operand->text_offset) memcpy(&text, arguments + operand->text_offset, sizeof(text));
  if (text) {
    number = UNSET;
  } else if (number == UNSET) {
    number = operand->fallback.number;
    text = operand->fallback.text;
    imaginary += operand->fallback_imaginary;
  }
  if (imaginary != 0 && !operand->is_complex) return refuse(OPFORGE_ERROR_ARGUMENT, "%s must be real", operand->name);
  if (number != UNSET && !(round_scalar(operand, &number) && round_scalar(operand, &imaginary))) {
    return refuse(OPFORGE_ERROR_ARGUMENT, "%s is a number that its type in this operation cannot hold", operand->name);
  }
  call->numbers[place] = number;
  call->imaginary_parts[place] = imaginary;
  call->texts[place] = text;
  return OPFORGE_SUCCESS;
}

static opforge_status read_call(const opforge_operation* operation, const void* arguments, struct call* call) {
  if (!operation) return refuse(OPFORGE_ERROR_NULL, "the operation is null; opforge_get gives that for a name not exported");
  if (!arguments) return refuse(OPFORGE_ERROR_NULL, "the arguments are null");
  memcpy(&call->common, arguments, sizeof(call->common));
  if (call->common.kind != operation->kind_tag) {
    return refuse(OPFORGE_ERROR_ARGUMENT, "the arguments of %s must start from opforge_%s_defaults()", operation->name,
                  operation->kind);
  }
  const char* const bytes = (const char*)arguments;
  const char* const stray = operation->stray_field(arguments);
  if (stray) return refuse(OPFORGE_ERROR_ARGUMENT, "%s is set, and %s has no use for it", stray, operation->name);
  opforge_status status = OPFORGE_SUCCESS;
  for (int place = 0; place < operation->operand_count && !status; ++place) {
    const struct operand* const operand = &operation->operands[place];
    call->arrays[place] = NULL;
    call->types[place] = 0;
    if (operand->array_offset) status = read_array(operand, (const opforge_tensor*)(bytes + operand->array_offset), call, place);
    if (operand->role != ARRAY && !status) status = read_value(operand, bytes, call, place);
  }
  return status;
}

static int are_same_texts(const char* a, const char* b) { return a && b ? !strcmp(a, b) : a == b; }

static int fills(const struct slot* slot, const struct operand* operand, const struct call* call, int place) {
  if (call->types[place] != slot->type) return 0;
  if (slot->type) return call->arrays[place]->rank == slot->rank;
  if (operand->role == ARRAY) return 1;
  if (operand->role != OPTION) return (call->numbers[place] != UNSET) == slot->has_number;
  return call->numbers[place] == slot->setting.number && are_same_texts(call->texts[place], slot->setting.text);
}

static int count_misfits(const opforge_operation* operation, const struct form* form, const struct call* call) {
  int misfits = !are_same_texts(call->common.config, form->config);
  for (int place = 0; place < operation->operand_count; ++place) {
    misfits += !fills(&form->slots[place], &operation->operands[place], call, place);
  }
  return misfits;
}

static opforge_status explain_misfit(const struct slot* slot, const struct operand* operand, const struct call* call, int place) {
  const char* const name = operand->name;
  const int type = call->types[place];
  if (slot->type && !type) {
    return refuse(OPFORGE_ERROR_NULL, operand->role == ARRAY ? "%s is missing: its pointer is null" : "%s_array is missing", name);
  }
  if (type && !slot->type) return refuse(OPFORGE_ERROR_ARGUMENT, "%s is given, and the nearest exported call has none", name);
  if (type != slot->type) {
    return refuse(OPFORGE_ERROR_ARGUMENT, "%s holds %s, and was exported in %s", name, type_names[type], type_names[slot->type]);
  }
  if (type) {
    return refuse(OPFORGE_ERROR_SHAPE, "%s has rank %d, and was exported with rank %d", name, call->arrays[place]->rank, slot->rank);
  }
  if (operand->role != OPTION) return refuse(OPFORGE_ERROR_ARGUMENT, "%s must be %s", name, slot->has_number ? "set" : "unset");
  refuse(OPFORGE_ERROR_ARGUMENT, "%s has a value that was not exported with these arrays; the nearest call has ", name);
  if (slot->setting.text || slot->setting.number == UNSET) {
    add_text("\"%s\"", slot->setting.text ? slot->setting.text : "none");
  } else {
    add_text("%g", slot->setting.number);
  }
  return OPFORGE_ERROR_ARGUMENT;
}

static opforge_status find_form(const opforge_operation* operation, int target, const struct call* call, const struct form** found) {
  const struct form* nearest = operation->forms;
  int fewest = MOST_OPERANDS + 2;
  for (const struct form* form = operation->forms; form < operation->forms + operation->form_count; ++form) {
    const int misfits = form->target == target ? count_misfits(operation, form, call) : fewest;
    if (misfits < fewest) {
      fewest = misfits;
      nearest = form;
    }
    if (!fewest) break;
  }
  *found = nearest;
  for (int place = 0; fewest && place < operation->operand_count; ++place) {
    const struct slot* const slot = &nearest->slots[place];
    if (!fills(slot, &operation->operands[place], call, place)) return explain_misfit(slot, &operation->operands[place], call, place);
  }
  return fewest ? refuse(OPFORGE_ERROR_ARGUMENT, "config is not one that was exported for this call") : OPFORGE_SUCCESS;
}

static int serves(plan_function plan, struct call* call) {
  call->fits = 1;
  call->launch_count = 0;
  return plan(call);
}

static int find_plan(const opforge_operation* operation, const struct form* form, struct call* call) {
  int* const latest = &latest_plans[operation->number % REMEMBERED_OPERATIONS];
  if (*latest < form->plan_count && serves(form->plans[*latest], call)) return 1;
  for (int number = 0; number < form->plan_count; ++number) {
    if (serves(form->plans[number], call)) {
      *latest = number;
      return 1;
    }
  }
  return 0;
}

/* It aligns one array after another, to see whether that is all that the call lacks. */
static opforge_status explain_no_plan(const opforge_operation* operation, const struct form* form, struct call* call) {
  for (int place = 0; place < operation->operand_count; ++place) {
    if (!call->arrays[place] || call->alignments[place] == WIDEST_ACCESS) continue;
    const int alignment = (int)call->alignments[place];
    call->alignments[place] = WIDEST_ACCESS;
    if (find_plan(operation, form, call)) {
      return refuse(OPFORGE_ERROR_ALIGNMENT, "%s is aligned to %d bytes, and the exported kernels need up to %d",
                    operation->operands[place].name, alignment, WIDEST_ACCESS);
    }
  }
  refuse(OPFORGE_ERROR_SHAPE, "the shapes, strides and scalars do not fit together, or were not exported");
  for (int place = 0; place < operation->operand_count; ++place) {
    const opforge_tensor* const array = call->arrays[place];
    const struct operand* const operand = &operation->operands[place];
    if (array) {
      add_text("; %s", operand->name);
      add_sizes(" ", array->shape, array->rank);
      add_sizes(" by ", array->strides, array->rank);
    } else if (operand->role > OPTION && call->numbers[place] != UNSET) {
      add_text("; %s %g", operand->name, call->numbers[place]);
    }
  }
  return OPFORGE_ERROR_SHAPE;
}

static opforge_status require_apart(const opforge_operation* operation, const struct call* call) {
  const struct operand* const operands = operation->operands;
  for (int a = 0; a < operation->operand_count; ++a) {
    if (!call->arrays[a] || !operands[a].is_written) continue;
    for (int b = 0; b < operation->operand_count; ++b) {
      if (b == a || !call->arrays[b] || (call->in_place[a][b] && are_one_array(call, a, b))) continue;
      if (share_memory(call, a, b)) {
        return refuse(OPFORGE_ERROR_OVERLAP, "%s overlaps %s; %s", operands[a].name, operands[b].name,
                      call->in_place[a][b] ? "they must be the very same array, or apart" : "give it memory of its own");
      }
    }
  }
  return OPFORGE_SUCCESS;
}

static opforge_status make_plan(const opforge_operation* operation, int target, struct call* call) {
  const struct form* form;
  const opforge_status status = find_form(operation, target, call, &form);
  if (status) return status;
  if (call->common.pdl == 1 && targets[target].arch < 90) {
    return refuse(OPFORGE_ERROR_ARGUMENT, "pdl needs sm_90 or later, and %s is sm_%d", targets[target].name, targets[target].arch);
  }
  memset(call->in_place, 0, sizeof(call->in_place));
  return find_plan(operation, form, call) ? require_apart(operation, call) : explain_no_plan(operation, form, call);
}

/* Gives the most scratch that any card needs. */
static opforge_status plan_for_every_card(const opforge_operation* operation, const void* arguments, size_t* scratch_bytes) {
  struct call call;
  call.scratch = NULL;
  opforge_status status = read_call(operation, arguments, &call);
  *scratch_bytes = 0;
  for (int target = 0; target < TARGET_COUNT && !status; ++target) {
    status = make_plan(operation, target, &call);
    if (!status && (size_t)call.scratch_bytes > *scratch_bytes) *scratch_bytes = (size_t)call.scratch_bytes;
  }
  return status;
}

opforge_status opforge_can_implement(const opforge_operation* operation, const void* arguments) {
  size_t scratch_bytes;
  return plan_for_every_card(operation, arguments, &scratch_bytes);
}

size_t opforge_scratch_bytes(const opforge_operation* operation, const void* arguments) {
  size_t scratch_bytes;
  plan_for_every_card(operation, arguments, &scratch_bytes);
  return scratch_bytes;
}

const char* opforge_status_text(opforge_status status) {
  if (status && status == last_status) return last_text;
  switch (status) {
    case OPFORGE_SUCCESS: return "success";
    case OPFORGE_ERROR_NULL: return "a pointer is null";
    case OPFORGE_ERROR_ARGUMENT: return "an argument is wrong, or was not exported";
    case OPFORGE_ERROR_SHAPE: return "a rank, a shape or a stride is wrong, or was not exported";
    case OPFORGE_ERROR_ALIGNMENT: return "an array has too little alignment";
    case OPFORGE_ERROR_OVERLAP: return "an output overlaps another array";
    case OPFORGE_ERROR_NO_CONTEXT: return "this thread has no current CUDA context";
    case OPFORGE_ERROR_DEVICE: return "this card's architecture was not exported";
    case OPFORGE_ERROR_DRIVER: return "the CUDA driver reports an error";
  }
  return "no such status";
}

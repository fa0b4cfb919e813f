
/* The second column lists the indices in the order of their strings, for a binary search. */
static const struct {
  const char *text;
  int64_t ranked;
} kiln_strings[] = {
$rows
  {NULL, -1},
};

int64_t ${name}_string_index(const char *text) {
  for (int64_t low = 0, high = text ? ${name}_STRING_COUNT : 0; low < high;) {
    const int64_t middle = (low + high) / 2, index = kiln_strings[middle].ranked;
    const int order = strcmp(text, kiln_strings[index].text);
    if (order == 0) return index;
    if (order < 0) high = middle;
    else low = middle + 1;
  }
  return -1;
}

const char *${name}_string_at(int64_t index) {
  return index >= 0 && index < ${name}_STRING_COUNT ? kiln_strings[index].text : NULL;
}

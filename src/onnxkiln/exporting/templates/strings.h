
/* Strings go in and come out as indices, from 0 up to this count. */
#define ${name}_STRING_COUNT $count

/* The index of a UTF-8 string. -1, which is a valid input too, stands for any that the model does not know. */
int64_t ${name}_string_index(const char *text);

/* The string with this index, or NULL if there is none. */
const char *${name}_string_at(int64_t index);

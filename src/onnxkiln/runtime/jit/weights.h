/* In a session, a context's weights are a table of addresses, so that a model's programs can share them. */
#define KILN_WEIGHT(number) (((char *const *)(const void *)context->weights)[number])


/* How the libraries and programs call the kernel process. ../wire.py describes the messages. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* The code of a reply that never came. */
#define WIRE_BROKEN INT32_MIN

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NUMBER(value) wire_number((char[24]){0}, (uint64_t)(value))

struct reply {
    int32_t code;
    uint32_t length;
    char *data; /* the receiver frees it */
};

/* Finds the driver root from the path of a file that lies `depth` directories below it. */
void wire_locate(const char *file, int depth);
void wire_locate_library(void);

/* Both give a connection to the kernel process, or -1. The second goes through an MPS socket if one
   answers, which is how the kernel process learns which daemon and namespace the caller can reach. */
int wire_connect(void);
int wire_connect_through_mps(void);

int wire_send(int connection, const char *const words[]);
struct reply wire_receive(int connection);
struct reply wire_call(int connection, const char *const words[]);

/* Copies a successful reply into `result`, frees it and gives its code, or `if_broken`.
   It aborts unless the sizes agree, since the kernel process then has a layout wrong. */
int wire_unpack(struct reply reply, void *result, size_t size, int if_broken);

const char *wire_number(char text[24], uint64_t value);

#pragma GCC visibility pop

/* What the tests of windows share. Each behaviour is tried on allocated, created and dynamic windows. */
#ifndef WINDOW_H
#define WINDOW_H

#include "check.h"

enum { WORDS = 40000, BYTES = WORDS * sizeof(long) };

struct window {
    MPI_Win handle;
    long *mine;
    MPI_Aint *bases; /* where each rank's words begin */
};

/* The displacement of a rank's word. */
static inline MPI_Aint word(struct window window, int owner, int index)
{
    return window.bases[owner] + index * sizeof(long);
}

void on_every_flavour(void (*behaviour)(struct window));

/* Defines a test that runs the block after it on each flavour of `window`. */
#define WINDOW_TEST(name)                                \
    static void name##_on(struct window window);         \
    static void name(void) { on_every_flavour(name##_on); } \
    static void name##_on(struct window window)

#endif

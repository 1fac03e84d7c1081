/* Runs a library's tagged send and receive of 8 bytes, cut into the steps that `make instructions` counts.
 *
 * Two sides take turns in one thread, so no step ever waits. A send ends when its buffer is free, and a receive when
 * it has been found complete. The file that includes this defines the three steps. */
#include <stdio.h>
#include <unistd.h>

enum { ROUNDS = 192, REPEATS = 3, TAG = 1, FLIGHT_MICROSECONDS = 2000 };

struct side;
typedef void step(struct side *);
static step post, send_message, receive;

/* Callgrind counts what runs inside this. */
__attribute__((noipa)) static void steps_counted(step *run, struct side *side)
{
    run(side);
    __asm__ volatile("");
}

/* Callgrind writes a file after this. */
__attribute__((noipa)) static void steps_dump(const char *name)
{
    printf("%d %d %s\n", 2 * ROUNDS, 2 * ROUNDS, name);
}

static void nothing(struct side *side)
{
    (void)side;
}

/* Runs the rounds, and counts the step `chosen` in each. */
static void rounds(struct side *const sides[2], step *chosen)
{
    step *const steps[] = {nothing, post, send_message, receive};
    for (int round = 0; round < ROUNDS; round++) {
        for (int next = 0; next < 4; next++) {
            if (steps[next] == receive)
                usleep(FLIGHT_MICROSECONDS);
            for (int index = 0; index < 2; index++) {
                if (steps[next] == chosen)
                    steps_counted(chosen, sides[index]);
                else
                    steps[next](sides[index]);
            }
        }
    }
}

static void count_steps(struct side *one, struct side *other)
{
    const struct { step *run; const char *name; } steps[] = {
        {nothing, "nothing"}, {post, "post_receive"}, {send_message, "send"}, {receive, "receive"}};
    struct side *const sides[] = {one, other};
    rounds(sides, NULL);
    for (int next = 0; next < 4 * REPEATS; next++) {
        rounds(sides, steps[next / REPEATS].run);
        steps_dump(steps[next / REPEATS].name);
    }
}

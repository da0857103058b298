/* Prints the microseconds that one CPU takes to go from one process to another, which does nothing. */

#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { TURNS = 10000 };

int main(void) {
    cpu_set_t cpu = {0};
    CPU_SET(0, &cpu);
    volatile int *turn = mmap(NULL, sizeof *turn, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (turn == MAP_FAILED || sched_setaffinity(0, sizeof cpu, &cpu))
        return 1;
    int child = fork();
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int own = !child; own < TURNS && child >= 0; own += 2) {
        while (*turn != own)
            sched_yield();
        *turn = own + 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    if (child > 0)
        printf("%.1f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / TURNS);
    return child < 0;
}

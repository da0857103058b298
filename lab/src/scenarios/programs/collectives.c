/* An MPI job that checks what its collectives give. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT (1 << 18)

int ours[COUNT], theirs[COUNT];

int main(void) {
    int rank, ranks, wrong = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int at = 0; at < COUNT; at++)
        ours[at] = at + rank;
    for (int count = 1; count <= COUNT; count *= 8) {
        MPI_Allreduce(ours, theirs, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int at = 0; at < count; at++)
            wrong += theirs[at] != ranks * at + ranks * (ranks - 1) / 2;
    }
    int share = COUNT / ranks;
    MPI_Alltoall(ours, share, MPI_INT, theirs, share, MPI_INT, MPI_COMM_WORLD);
    for (int at = 0; at < share * ranks; at++)
        wrong += theirs[at] != rank * share + at % share + at / share;
    MPI_Bcast(ours, COUNT, MPI_INT, ranks - 1, MPI_COMM_WORLD);
    for (int at = 0; at < COUNT; at++)
        wrong += ours[at] != at + ranks - 1;
    printf("rank %d of %d found %d wrong\n", rank, ranks, wrong);
    MPI_Finalize();
    return wrong != 0;
}

/* A stand-in for NCCL between two processes, on host memory and a Unix socket. Its signatures are those of nccl.h. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct { char internal[128]; } ncclUniqueId;
typedef struct { int socket, rank; } *ncclComm_t;
enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, UINT8 = 1, FLOAT32 = 7 };

int ncclGetVersion(int *version) { *version = 22907; return SUCCESS; }
const char *ncclGetErrorString(int status) { return status == SYSTEM_ERROR ? "system error" : "invalid argument"; }

int ncclGetUniqueId(ncclUniqueId *id) {
    memset(id, 0, sizeof *id);
    sprintf(id->internal + 64, "nccl-%d-%ld", getpid(), random()); /* after zeros, so all 128 bytes must arrive */
    return SUCCESS;
}

int ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    struct sockaddr_un address = {AF_UNIX};
    struct sockaddr *place = (struct sockaddr *)&address;
    int own = socket(AF_UNIX, SOCK_STREAM, 0);
    if (ranks != 2 || strncmp(id.internal + 64, "nccl-", 5)) return INVALID_ARGUMENT;
    strcpy(address.sun_path + 1, id.internal + 64);
    if (!rank && (bind(own, place, sizeof address) || listen(own, 1))) return SYSTEM_ERROR;
    while (rank && connect(own, place, sizeof address)) usleep(10000);
    *comm = malloc(sizeof **comm);
    (*comm)->socket = rank ? own : accept(own, 0, 0), (*comm)->rank = rank;
    return SUCCESS;
}

/* Both ends must make the same call with the same count, or the real one would hang. */
static int agree(ncclComm_t comm, size_t call, size_t count) {
    size_t ours[] = {call, count}, theirs[2];
    send(comm->socket, ours, sizeof ours, MSG_NOSIGNAL);
    return recv(comm->socket, theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs && !memcmp(ours, theirs, sizeof ours);
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, ncclComm_t comm, void *stream) {
    return type == FLOAT32 && !operation && agree(comm, 1, count) ? SUCCESS : INVALID_ARGUMENT;
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, ncclComm_t comm, void *stream) {
    if (type != UINT8 || root || !agree(comm, 2, count)) return INVALID_ARGUMENT;
    ssize_t moved = comm->rank ? recv(comm->socket, to, count, MSG_WAITALL) : send(comm->socket, from, count, MSG_NOSIGNAL);
    return moved == count ? SUCCESS : SYSTEM_ERROR;
}

int ncclCommAbort(ncclComm_t comm) { return shutdown(comm->socket, SHUT_RDWR), SUCCESS; }

#define UNUSED(name) int nccl##name(void) { return INVALID_ARGUMENT; }
UNUSED(Reduce) UNUSED(AllGather) UNUSED(ReduceScatter) UNUSED(Send) UNUSED(Recv) UNUSED(CommDestroy) UNUSED(GroupStart)
UNUSED(GroupEnd) UNUSED(CommWindowRegister) UNUSED(CommWindowDeregister) UNUSED(CommSuspend) UNUSED(CommResume)

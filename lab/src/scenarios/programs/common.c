/* What the C programs here share: one context, and queue pairs that are connected to each other. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ALL_RIGHTS \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define PATIENCE_MS 60000
#define MUST(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, strerror(errno)); \
            exit(1); \
        } \
    } while (0)

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_port_attr port;
struct ibv_ah_attr own;

void open_adapter(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    MUST(context = ibv_open_device(devices[0]));
    MUST(pd = ibv_alloc_pd(context));
    MUST(!ibv_query_port(context, 1, &port));
    own = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1, .is_global = 1, .grh.hop_limit = 1};
    MUST(!ibv_query_gid(context, 1, 0, &own.grh.dgid));
}

struct ibv_qp *create_qp(enum ibv_qp_type type, struct ibv_cq *cq, struct ibv_srq *srq) {
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = type, .sq_sig_all = 1, .cap = {16, 16, 2, 2, 32}};
    return ibv_create_qp(pd, &wanted);
}

void connect_qp(struct ibv_qp *qp, uint32_t peer) {
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS, .ah_attr = own,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
        .min_rnr_timer = 1, .timeout = 19, .retry_cnt = 7, .rnr_retry = 1};
    MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    int responder = qp->qp_type == IBV_QPT_XRC_SEND ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder));
    to.qp_state = IBV_QPS_RTS;
    int requester = qp->qp_type == IBV_QPT_XRC_RECV ? 0 : IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | requester));
}

struct pair {
    struct ibv_qp *sender, *receiver;
};

/* Each has a CQ of its own. The receiver's reports to `channel`. */
struct pair create_pair(struct ibv_comp_channel *channel, struct ibv_srq *srq) {
    struct pair pair;
    MUST(pair.sender = create_qp(IBV_QPT_RC, ibv_create_cq(context, 32, NULL, NULL, 0), NULL));
    MUST(pair.receiver = create_qp(IBV_QPT_RC, ibv_create_cq(context, 32, NULL, channel, 0), srq));
    connect_qp(pair.sender, pair.receiver->qp_num);
    connect_qp(pair.receiver, pair.sender->qp_num);
    return pair;
}

void destroy_pair(struct pair pair) {
    struct ibv_cq *cqs[] = {pair.sender->send_cq, pair.receiver->send_cq};
    MUST(!ibv_destroy_qp(pair.sender) && !ibv_destroy_qp(pair.receiver));
    MUST(!ibv_destroy_cq(cqs[0]) && !ibv_destroy_cq(cqs[1]));
}

struct ibv_wc completion(struct ibv_qp *qp) {
    struct ibv_wc wc;
    time_t deadline = time(NULL) + PATIENCE_MS / 1000;
    while (ibv_poll_cq(qp->send_cq, 1, &wc) == 0)
        MUST(time(NULL) < deadline);
    return wc;
}

struct ibv_sge part(struct ibv_mr *mr, size_t offset, uint32_t len) {
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, len, mr->lkey};
}

void post_receive(struct ibv_qp *qp, struct ibv_sge sge) {
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    MUST(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

/* Runs one request to its end. `remote` has the peer's key. */
enum ibv_wc_status transfer(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_sge local,
                            struct ibv_sge remote) {
    struct ibv_send_wr wr = {.sg_list = &local, .num_sge = 1, .opcode = opcode, .imm_data = htonl(77)}, *bad;
    wr.wr.rdma.remote_addr = remote.addr;
    wr.wr.rdma.rkey = remote.lkey;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.compare_add = 2;
        wr.wr.atomic.rkey = remote.lkey;
    }
    MUST(!ibv_post_send(qp, &wr, &bad));
    return completion(qp).status;
}

int is_readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms);
}

char *map_pages(size_t len) {
    char *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(pages != MAP_FAILED);
    return pages;
}

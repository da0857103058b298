/* Has libmlx5 post the requests of posts.rs, and prints its QPs' numbers. Usage: posts DEVICE */

#include <endian.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) \
    do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

static const uint64_t ADDRESS = 0x1122334455667788;
static const uint32_t RKEY = 0xa1b2c3d4, IMMEDIATE = 0x0badcafe, PEER_QPN = 0x4321, QKEY = 0x1234;
static const union ibv_gid PEER = { .raw = { 0xfe, 0x80, [15] = 7 } };

static struct ibv_ah_attr local = {
    .dlid = 0x909, .sl = 2, .port_num = 1, .static_rate = IBV_RATE_40_GBPS,
};
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;

/* Nobody has the peer's LID, and with no timeout the QP waits for ever. */
static struct ibv_qp *queue_pair(enum ibv_qp_type type)
{
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = type,
        .cap = { .max_send_wr = 64, .max_recv_wr = 1, .max_send_sge = 2, .max_recv_sge = 1,
                 .max_inline_data = 64 },
    };
    struct ibv_qp_attr settings = {
        .port_num = 1, .qkey = QKEY, .path_mtu = IBV_MTU_2048, .dest_qp_num = PEER_QPN,
        .max_dest_rd_atomic = 4, .max_rd_atomic = 4, .ah_attr = local,
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    int reliable = type == IBV_QPT_RC ? ~0 : 0;
    int peer = type == IBV_QPT_UD ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (peer ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
        [IBV_QPS_RTR] = peer | (reliable & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)),
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN |
            (reliable & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)),
    };

    MUST(qp);
    for (settings.qp_state = IBV_QPS_INIT; settings.qp_state <= IBV_QPS_RTS; settings.qp_state++)
        MUST(!ibv_modify_qp(qp, &settings, IBV_QP_STATE | masks[settings.qp_state]));
    printf("%u\n", qp->qp_num);
    return qp;
}

/* Posts `request` with a payload of one or two pieces. */
static void post(struct ibv_qp *qp, struct ibv_send_wr request, uint32_t first, uint32_t second)
{
    struct ibv_sge pieces[] = {
        { (uintptr_t)mr->addr, first, mr->lkey }, { (uintptr_t)mr->addr + first, second, mr->lkey },
    };
    struct ibv_send_wr *bad;

    request.sg_list = pieces;
    request.num_sge = !!first + !!second;
    MUST(!ibv_post_send(qp, &request, &bad));
}

#define REQUEST(code, flags, ...) \
    (struct ibv_send_wr){ .opcode = IBV_WR_##code, .send_flags = IBV_SEND_SIGNALED | (flags), __VA_ARGS__ }
#define REMOTE .wr.rdma = { ADDRESS, RKEY }
#define WITH_IMMEDIATE .imm_data = htobe32(IMMEDIATE)
#define TO(handle) .wr.ud = { handle, PEER_QPN, QKEY }

int main(int argc, char **argv)
{
    struct ibv_device **device = ibv_get_device_list(NULL);
    unsigned char *bytes = aligned_alloc(4096, 4096);

    MUST(argc == 2 && device && bytes);
    while (*device && strcmp(ibv_get_device_name(*device), argv[1]))
        device++;
    MUST(*device);
    for (int at = 0; at < 4096; at++)
        bytes[at] = at + 1;
    struct ibv_context *context = ibv_open_device(*device);
    MUST(context && (pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 255, NULL, NULL, 0)));
    MUST(mr = ibv_reg_mr(pd, bytes, 4096, IBV_ACCESS_LOCAL_WRITE));

    struct ibv_qp *rc = queue_pair(IBV_QPT_RC);
    post(rc, REQUEST(SEND, 0), 100, 0);
    post(rc, REQUEST(SEND, 0), 100, 200);
    post(rc, REQUEST(SEND, IBV_SEND_INLINE), 0, 0);
    post(rc, REQUEST(SEND, IBV_SEND_INLINE), 5, 0);
    post(rc, REQUEST(SEND, IBV_SEND_INLINE), 64, 0);
    post(rc, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, 100, 0);
    post(rc, REQUEST(SEND, IBV_SEND_FENCE), 100, 0);
    post(rc, REQUEST(SEND_WITH_IMM, IBV_SEND_SOLICITED, WITH_IMMEDIATE), 100, 0);
    post(rc, REQUEST(SEND_WITH_INV, 0, .invalidate_rkey = RKEY), 100, 0);
    post(rc, REQUEST(RDMA_WRITE, 0, REMOTE), 100, 0);
    post(rc, REQUEST(RDMA_WRITE, IBV_SEND_INLINE, REMOTE), 30, 0);
    post(rc, REQUEST(RDMA_WRITE_WITH_IMM, 0, REMOTE, WITH_IMMEDIATE), 100, 0);
    post(rc, REQUEST(RDMA_READ, 0, REMOTE), 100, 200);
    post(rc, REQUEST(ATOMIC_CMP_AND_SWP, 0, .wr.atomic = { ADDRESS, 0x0102, 0x0304, RKEY }), 8, 0);
    post(rc, REQUEST(ATOMIC_FETCH_AND_ADD, 0, .wr.atomic = { ADDRESS, 0x0506, 0, RKEY }), 8, 0);

    struct ibv_qp *uc = queue_pair(IBV_QPT_UC);
    post(uc, REQUEST(SEND, 0), 100, 0);
    post(uc, REQUEST(RDMA_WRITE, 0, REMOTE), 100, 0);

    struct ibv_ah_attr global = local;
    global.is_global = 1;
    global.grh = (struct ibv_global_route){ PEER, .flow_label = 5, .hop_limit = 64, .traffic_class = 8 };
    struct ibv_ah *near = ibv_create_ah(pd, &local), *far = ibv_create_ah(pd, &global);
    struct ibv_qp *ud = queue_pair(IBV_QPT_UD);
    MUST(near && far);
    post(ud, REQUEST(SEND, 0, TO(near)), 100, 0);
    post(ud, REQUEST(SEND_WITH_IMM, IBV_SEND_INLINE, TO(far), WITH_IMMEDIATE), 30, 0);

    MUST(!ibv_destroy_qp(rc) && !ibv_destroy_qp(uc) && !ibv_destroy_qp(ud));
    /* The kernel revokes the key, to keep it for the next region. */
    return ibv_dereg_mr(mr);
}

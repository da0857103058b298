/*
 * The workload of `cargo bench --bench instructions`, on libibverbs: an RC QP that is connected to
 * itself, and then many, with 8-byte buffers. With -DEXTENDED it uses ibv_wr_* and ibv_start_poll,
 * and otherwise ibv_post_send and ibv_poll_cq.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEPTH = 128, ROUNDS = 4, SIZE = 8, PORT = 1, SEND = 1, RECEIVE = 2, MANY = 1000 };

#define MEASURED __attribute__((noipa)) bool
#define NEED(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

#ifdef EXTENDED
typedef struct ibv_cq_ex Cq;
#define PLAIN(cq) ibv_cq_ex_to_cq(cq)
#else
typedef struct ibv_cq Cq;
#define PLAIN(cq) (cq)
#endif

static struct ibv_qp *qp;
static struct ibv_qp_ex *extended;

static inline bool post_send(uintptr_t address, uint32_t key)
{
#ifdef EXTENDED
	ibv_wr_start(extended);
	extended->wr_id = SEND;
	extended->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(extended);
	ibv_wr_set_sge(extended, key, address, SIZE);
	return !ibv_wr_complete(extended);
#else
	struct ibv_sge piece = { address, SIZE, key };
	struct ibv_send_wr *refused, request = {
		.wr_id = SEND, .sg_list = &piece, .num_sge = 1,
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
	};
	return !ibv_post_send(qp, &request, &refused);
#endif
}

/* Whether the request `id` has succeeded, or with none, whether the CQ is empty. */
static inline bool poll(Cq *cq, uint64_t id)
{
#ifdef EXTENDED
	struct ibv_poll_cq_attr attributes = { 0 };
	if (ibv_start_poll(cq, &attributes))
		return !id;
	bool is_right = cq->status == IBV_WC_SUCCESS && cq->wr_id == id &&
			(id != RECEIVE || ibv_wc_read_byte_len(cq) == SIZE);
	ibv_end_poll(cq);
	return is_right;
#else
	struct ibv_wc wc;
	if (ibv_poll_cq(cq, 1, &wc) != 1)
		return !id;
	return wc.status == IBV_WC_SUCCESS && wc.wr_id == id && (id != RECEIVE || wc.byte_len == SIZE);
#endif
}

MEASURED measured_post_send(uintptr_t address, uint32_t key) { return post_send(address, key); }
MEASURED measured_post_among_many(uintptr_t address, uint32_t key) { return post_send(address, key); }
MEASURED measured_poll_send(Cq *cq) { return poll(cq, SEND); }
MEASURED measured_poll_among_many(Cq *cq) { return poll(cq, SEND); }
MEASURED measured_poll_receive(Cq *cq) { return poll(cq, RECEIVE); }
MEASURED measured_poll_empty(Cq *cq) { return poll(cq, 0); }

MEASURED measured_post_receive(uintptr_t address, uint32_t key)
{
	struct ibv_sge piece = { address, SIZE, key };
	struct ibv_recv_wr *refused, request = { .wr_id = RECEIVE, .sg_list = &piece, .num_sge = 1 };
	return !ibv_post_recv(qp, &request, &refused);
}

static Cq *create_cq(struct ibv_context *context, int entries)
{
#ifdef EXTENDED
	struct ibv_cq_init_attr_ex description = {
		.cqe = entries, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	Cq *cq = ibv_create_cq_ex(context, &description);
#else
	Cq *cq = ibv_create_cq(context, entries, NULL, NULL, 0);
#endif
	NEED(cq);
	return cq;
}

/* Makes a QP, and makes it the one that is posted to. */
static void create_qp(struct ibv_pd *pd, Cq *sent, Cq *received, int depth)
{
	struct ibv_qp_init_attr_ex description = {
		.send_cq = PLAIN(sent), .recv_cq = PLAIN(received), .qp_type = IBV_QPT_RC, .pd = pd,
		.cap = { .max_send_wr = depth, .max_recv_wr = depth, .max_send_sge = 1, .max_recv_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	NEED((qp = ibv_create_qp_ex(pd->context, &description)) && (extended = ibv_qp_to_qp_ex(qp)));
}

static void connect_to_itself(const struct ibv_port_attr *port)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = PORT, .path_mtu = port->active_mtu,
		.dest_qp_num = qp->qp_num, .ah_attr = { .dlid = port->lid, .port_num = PORT },
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(void)
{
	static char memory[2][DEPTH][64];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	NEED(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_port_attr port;
	NEED(context && !ibv_query_port(context, PORT, &port));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	Cq *sent = create_cq(context, DEPTH), *received = create_cq(context, DEPTH);
	NEED(pd);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE);
	NEED(mr);
	create_qp(pd, sent, received, DEPTH);
	connect_to_itself(&port);

	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < DEPTH; i++) {
			NEED(measured_post_receive((uintptr_t)memory[0][i], mr->lkey));
			NEED(measured_post_send((uintptr_t)memory[1][i], mr->lkey));
		}
		/* Nothing is polled before it is there. */
		sleep(2);
		for (int i = 0; i < DEPTH; i++)
			NEED(measured_poll_send(sent) && measured_poll_receive(received));
		for (int i = 0; i < DEPTH; i++)
			NEED(measured_poll_empty(sent));
	}

	static struct ibv_qp *qps[MANY];
	sent = create_cq(context, MANY);
	received = create_cq(context, MANY);
	for (int i = 0; i < MANY; i++) {
		create_qp(pd, sent, received, 1);
		connect_to_itself(&port);
		NEED(measured_post_receive((uintptr_t)memory[0][0], mr->lkey));
		/* This shuffles them as they come. */
		int place = rand() % (i + 1);
		qps[i] = qps[place];
		qps[place] = qp;
	}
	for (int i = 0; i < MANY; i++) {
		extended = ibv_qp_to_qp_ex(qp = qps[i]);
		NEED(measured_post_among_many((uintptr_t)memory[1][0], mr->lkey));
	}
	sleep(2);
	for (int i = 0; i < MANY; i++)
		NEED(measured_poll_among_many(sent));
	return 0;
}

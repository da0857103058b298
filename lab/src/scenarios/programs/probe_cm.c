/* The same for librdmacm, with a port that connects to itself. The argument is its address. */

#define CALL(call) printf("%s: %s\n", #call, (call) ? strerror(errno) : "done")
#define AT(host, number) \
    ((struct sockaddr *)&(struct sockaddr_in){AF_INET, htons(number), {inet_addr(host)}})

const char *ours;
struct rdma_event_channel *servers, *clients;

struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;
    MUST(!rdma_create_id(channel, &id, NULL, space));
    return id;
}

/* Prints the next event, and returns its ID. */
struct rdma_cm_id *next(struct rdma_event_channel *channel) {
    struct rdma_cm_event *event;
    MUST(is_readable(channel->fd, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
    struct rdma_conn_param it = event->param.conn;
    struct rdma_cm_id *id = event->id;
    printf("%s %d, %d bytes \"%s\"", rdma_event_str(event->event), event->status, it.private_data_len,
           it.private_data_len ? (char *)it.private_data : "");
    if (id->qp_type == IBV_QPT_UD)
        printf(", QP %d, Q_Key %#x\n", event->param.ud.qp_num, event->param.ud.qkey);
    else
        printf(", reads %d %d, retries %d %d\n", it.responder_resources, it.initiator_depth, it.retry_count,
               it.rnr_retry_count);
    rdma_ack_cm_event(event);
    return id;
}

struct rdma_cm_id *resolved(enum rdma_port_space space, int number) {
    struct rdma_cm_id *id = new_id(clients, space);
    MUST(!rdma_resolve_addr(id, NULL, AT(ours, number), PATIENCE_MS));
    next(clients);
    MUST(!rdma_resolve_route(id, PATIENCE_MS));
    next(clients);
    return id;
}

void give_qp(struct rdma_cm_id *id) {
    MUST(!rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}}));
}

void print_qp(struct rdma_cm_id *id) {
    struct ibv_qp_attr is;
    MUST(!ibv_query_qp(id->qp, &is, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    printf("QP in state %d, rights %#x, reads %d %d, retries %d %d, RNR timer %d\n", is.qp_state,
           is.qp_access_flags, is.max_dest_rd_atomic, is.max_rd_atomic, is.retry_cnt, is.rnr_retry, is.min_rnr_timer);
}

void bindings(void) {
    struct rdma_cm_id *first = new_id(servers, RDMA_PS_TCP), *second = new_id(servers, RDMA_PS_TCP), *id;
    int on = 1;
    CALL(rdma_create_id(servers, &id, NULL, 0x77));
    CALL(rdma_bind_addr(first, AT("198.51.100.9", 7000)));
    CALL(rdma_bind_addr(first, AT(ours, 7000)));
    CALL(rdma_bind_addr(first, AT(ours, 7001)));
    CALL(rdma_resolve_route(first, 100));
    CALL(rdma_disconnect(first));
    CALL(rdma_bind_addr(second, AT(ours, 7000)));
    CALL(rdma_bind_addr(second, AT("0.0.0.0", 7000)));
    CALL(rdma_bind_addr(second, AT("0.0.0.0", 0)));
    VALUE(first->verbs != NULL), VALUE(second->verbs != NULL), VALUE(rdma_get_src_port(second) != 0);
    CALL(rdma_set_option(first, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, sizeof on));
    CALL(rdma_set_option(first, RDMA_OPTION_ID, 99, &on, sizeof on));
    rdma_destroy_id(first), rdma_destroy_id(second);

    first = new_id(servers, RDMA_PS_TCP), second = new_id(servers, RDMA_PS_TCP);
    for (int at = 0; at < 2; at++) {
        CALL(rdma_set_option(at ? first : second, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on));
        CALL(rdma_bind_addr(at ? first : second, AT(ours, 7000)));
    }
    CALL(rdma_listen(first, 1));
    rdma_destroy_id(second);
    CALL(rdma_listen(first, 1));
    rdma_destroy_id(first);
}

void connections(void) {
    char much[100] = "";
    struct rdma_conn_param request = {"hello", 6, 2, 4, 1, 5, 6}, reply = {"welcome", 8, 4, 1, 1, 0, 3};
    struct rdma_cm_id *listener = new_id(servers, RDMA_PS_TCP), *client = resolved(RDMA_PS_TCP, 7000);
    give_qp(client);
    CALL(rdma_connect(client, &(struct rdma_conn_param){much, 57}));
    CALL(rdma_connect(client, &request));
    next(clients);

    MUST(!rdma_bind_addr(listener, AT("0.0.0.0", 7000)) && !rdma_listen(listener, 4));
    client = resolved(RDMA_PS_TCP, 7000);
    give_qp(client);
    CALL(rdma_connect(client, &request));
    CALL(rdma_reject(next(servers), "sorry", 6));
    next(clients);

    /* With no QP, the client sees the reply before it is confirmed. */
    client = resolved(RDMA_PS_TCP, 7000);
    CALL(rdma_connect(client, &(struct rdma_conn_param){.qp_num = 1234}));
    struct rdma_cm_id *server = next(servers);
    give_qp(server);
    CALL(rdma_accept(server, NULL));
    CALL(rdma_reject(next(clients), "why not", 8));
    next(servers);

    client = resolved(RDMA_PS_TCP, 7000);
    give_qp(client);
    CALL(rdma_connect(client, &request));
    server = next(servers);
    VALUE(rdma_get_dst_port(server) == rdma_get_src_port(client)), VALUE(ntohs(rdma_get_src_port(server)));
    VALUE(server->route.addr.dst_sin.sin_addr.s_addr == inet_addr(ours)), VALUE(server->route.num_paths);
    give_qp(server);
    CALL(rdma_accept(server, &reply));
    next(clients), next(servers);
    print_qp(client), print_qp(server);
    CALL(rdma_notify(server, IBV_EVENT_COMM_EST));
    CALL(rdma_accept(server, &reply));
    CALL(rdma_disconnect(client));
    next(servers);
    CALL(rdma_disconnect(server));
    next(clients), next(clients), next(servers);
}

void channels(void) {
    struct rdma_cm_event *event;
    struct rdma_event_channel *other = rdma_create_event_channel();
    MUST(!fcntl(other->fd, F_SETFL, O_NONBLOCK));
    CALL(rdma_get_cm_event(other, &event));
    struct rdma_cm_id *id = new_id(clients, RDMA_PS_TCP);
    MUST(!rdma_resolve_addr(id, NULL, AT(ours, 7000), PATIENCE_MS));
    VALUE(is_readable(clients->fd, PATIENCE_MS));
    CALL(rdma_migrate_id(id, other));
    VALUE(is_readable(clients->fd, 0)), VALUE(is_readable(other->fd, 0));
    CALL(rdma_destroy_id(id));
    VALUE(is_readable(other->fd, 0));
}

void lookups(void) {
    struct rdma_cm_id *listener = new_id(servers, RDMA_PS_UDP);
    struct rdma_conn_param request = {"where", 6}, reply = {"here", 5, .qp_num = 1234};
    CALL(rdma_connect(resolved(RDMA_PS_UDP, 7000), &request));
    next(clients);
    MUST(!rdma_bind_addr(listener, AT(ours, 7000)) && !rdma_listen(listener, 4));
    CALL(rdma_connect(resolved(RDMA_PS_UDP, 7000), &request));
    CALL(rdma_reject(next(servers), "no", 3));
    next(clients);
    CALL(rdma_connect(resolved(RDMA_PS_UDP, 7000), &request));
    CALL(rdma_accept(next(servers), &reply));
    next(clients);
    CALL(rdma_join_multicast(listener, AT("239.1.2.3", 0), NULL));
}

int main(int count, char **arguments) {
    MUST(count == 2);
    ours = arguments[1];
    probe_verbs(), probe_extensions(), awkward_programs();
    MUST((servers = rdma_create_event_channel()) && (clients = rdma_create_event_channel()));
    bindings(), connections(), channels(), lookups();
    puts("the end");
}

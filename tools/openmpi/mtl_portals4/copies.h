/*
 * Short sends, for mtl/portals4. Patch 02 calls this, and has the protocol.
 *
 * A short message is put from a copy, which stays offered for a get until the receiver is known to have the bytes.
 * An entry costs more to append and unlink than the put does, so small copies keep theirs, and are used again.
 */
#ifndef PORTCULLIS_COPIES_H
#define PORTCULLIS_COPIES_H

/* The room in a copy that is used again, and the most that are kept idle. */
enum { SMALL_COPY = 256, MOST_IDLE_COPIES = 128 };

/* The low bits of a put's header data, which hold the sender's rank. The rest name the copy. */
enum { RANK_BITS = 24 };

typedef struct copy {
    ompi_mtl_portals4_base_request_t super;
    struct copy *next_idle;
    ptl_handle_me_t entry;
    ptl_match_bits_t name;
    size_t length;
    /* The ack and the get, which may come in either order. */
    int awaited;
    char bytes[];
} copy_t;

static struct {
    opal_mutex_t lock;
    /* All of memory. A copy is held until its ack in any case, so the descriptor reports no sends. */
    ptl_handle_md_t descriptor;
    copy_t *idle;
    int idle_count;
} copies = {.lock = OPAL_MUTEX_STATIC_INIT, .descriptor = PTL_INVALID_HANDLE};

/* The program may already have been told that the send is complete, so the job ends. */
static void on_lost_send(const ptl_event_t *event)
{
    if (ompi_mpi_state >= OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT) return;
    ompi_rte_abort(1, PTL_NI_DROPPED == event->ni_fail_type
                          ? "mtl/portals4: a message is lost: its receiver has too many unreceived ones"
                          : "mtl/portals4: a message is lost: its receiver is unreachable");
}

static void release_copy(copy_t *copy)
{
    OPAL_THREAD_LOCK(&copies.lock);
    bool is_kept = copy->length <= SMALL_COPY && copies.idle_count < MOST_IDLE_COPIES;
    if (is_kept) {
        copy->next_idle = copies.idle;
        copies.idle = copy;
        copies.idle_count++;
    }
    OPAL_THREAD_UNLOCK(&copies.lock);
    if (!is_kept && PTL_OK == PtlMEUnlink(copy->entry)) free(copy);
}

static int on_copy_event(ptl_event_t *event, ompi_mtl_portals4_base_request_t *base)
{
    copy_t *copy = (copy_t *) base;
    if (OPAL_UNLIKELY(PTL_NI_OK != event->ni_fail_type)) {
        on_lost_send(event);
        return OMPI_SUCCESS;
    }
    /* No get comes if a receive took the message, or an overflow block took every byte. */
    bool is_taken =
        PTL_EVENT_ACK == event->type && (PTL_PRIORITY_LIST == event->ptl_list || event->mlength == copy->length);
    if (is_taken || 0 == --copy->awaited) release_copy(copy);
    return OMPI_SUCCESS;
}

/* Returns NULL if there is no room. */
static copy_t *new_copy(size_t room, ptl_match_bits_t name)
{
    ptl_md_t memory = {.length = PTL_SIZE_MAX,
                       .options = PTL_MD_EVENT_SEND_DISABLE,
                       .eq_handle = ompi_mtl_portals4.send_eq_h,
                       .ct_handle = PTL_CT_NONE};
    if (PTL_INVALID_HANDLE == copies.descriptor &&
        PTL_OK != PtlMDBind(ompi_mtl_portals4.ni_h, &memory, &copies.descriptor)) {
        return NULL;
    }
    copy_t *copy = malloc(sizeof *copy + room);
    if (NULL == copy) return NULL;
    *copy = (copy_t) {.super.event_callback = on_copy_event, .name = name};
    ptl_me_t offer = {
        .start = copy->bytes,
        .length = room,
        .ct_handle = PTL_CT_NONE,
        .uid = ompi_mtl_portals4.uid,
        .options = PTL_ME_OP_GET | PTL_ME_EVENT_LINK_DISABLE | PTL_ME_EVENT_UNLINK_DISABLE,
        .match_id.phys = {PTL_NID_ANY, PTL_PID_ANY},
        .match_bits = name,
        .ignore_bits = (1 << RANK_BITS) - 1,
    };
    if (ompi_mtl_portals4.use_logical) offer.match_id.rank = PTL_RANK_ANY;
    if (PTL_OK == PtlMEAppend(ompi_mtl_portals4.ni_h, ompi_mtl_portals4.read_idx, &offer, PTL_PRIORITY_LIST, copy,
                              &copy->entry)) {
        return copy;
    }
    free(copy);
    return NULL;
}

/* Sends a copy of the request's message. The request is then complete. */
static int send_copy(const void *start, ompi_communicator_t *comm, int tag, ptl_process_t peer,
                     const ompi_mtl_portals4_isend_request_t *request)
{
    size_t length = request->length;
    OPAL_THREAD_LOCK(&copies.lock);
    copy_t *copy = length <= SMALL_COPY ? copies.idle : NULL;
    if (NULL == copy) {
        copy = new_copy(length <= SMALL_COPY ? SMALL_COPY : length, request->opcount << RANK_BITS);
    } else {
        copies.idle = copy->next_idle;
        copies.idle_count--;
    }
    OPAL_THREAD_UNLOCK(&copies.lock);
    if (NULL == copy) return OMPI_ERR_OUT_OF_RESOURCE;

    copy->length = length;
    copy->awaited = 2;
    if (length > 0) memcpy(copy->bytes, start, length);
    ptl_match_bits_t bits;
    MTL_PORTALS4_SET_SEND_BITS(bits, comm->c_contextid, comm->c_my_rank, tag, MTL_PORTALS4_SHORT_MSG);
    int status = PtlPut(copies.descriptor, (ptl_size_t) copy->bytes, length, PTL_ACK_REQ, peer,
                        ompi_mtl_portals4.recv_idx, bits, 0, copy, copy->name | comm->c_my_rank);
    if (OPAL_UNLIKELY(PTL_OK != status)) {
        release_copy(copy);
        return ompi_mtl_portals4_get_error(status);
    }
    /* A rank that only sends must still read its acks, which free the copies. */
    if (0 == request->opcount % 32) ompi_mtl_portals4_progress();
    return OMPI_SUCCESS;
}

#endif

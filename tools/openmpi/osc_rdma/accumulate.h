/*
 * An accumulate on another process's memory, for osc/rdma. Patch 11 calls it under the target's accumulate lock.
 *
 * It gets all of the target's elements into an array, combines them there, and puts them back. So any datatype takes
 * two round trips, and the lock is never held while the program is outside MPI.
 */
#ifndef PORTCULLIS_ACCUMULATE_H
#define PORTCULLIS_ACCUMULATE_H

/* Elements in this process. With no type, there are none. */
typedef struct {
    void *address;
    int count;
    ompi_datatype_t *type;
} data_t;

typedef struct {
    ompi_win_t *window;
    int rank;
    ptrdiff_t offset;
    int count;
    ompi_datatype_t *type;
} target_t;

static int get_and_wait(data_t into, target_t from)
{
    ompi_request_t *request;
    int code = ompi_osc_rdma_rget(into.address, into.count, into.type, from.rank, from.offset, from.count, from.type,
                                  from.window, &request);
    return code == OMPI_SUCCESS ? ompi_request_wait(&request, MPI_STATUS_IGNORE) : code;
}

/* btl/portcullis completes a put only once the target has its data. */
static int put_and_wait(data_t from, target_t into)
{
    ompi_request_t *request;
    int code = ompi_osc_rdma_rput(from.address, from.count, from.type, into.rank, into.offset, into.count, into.type,
                                  into.window, &request);
    return code == OMPI_SUCCESS ? ompi_request_wait(&request, MPI_STATUS_IGNORE) : code;
}

static int copy_data(data_t from, data_t into)
{
    return ompi_datatype_sndrcv(from.address, from.count, from.type, into.address, into.count, into.type);
}

/* Returns OMPI_ERR_NOT_SUPPORTED, having done nothing, if the elements are too many to hold. */
static int accumulate_at_once(data_t origin, data_t result, target_t target, ompi_op_t *op)
{
    bool replaces = op == &ompi_mpi_op_replace.op;
    size_t target_bytes = target.type->super.size * target.count;
    size_t origin_bytes = op == &ompi_mpi_op_no_op.op ? 0 : origin.type->super.size * origin.count;
    if (target_bytes == 0) return OMPI_SUCCESS;
    if (origin_bytes > target_bytes) return MPI_ERR_TRUNCATE;
    if (origin_bytes == 0 || (replaces && origin_bytes == target_bytes)) {
        int code = result.type ? get_and_wait(result, target) : OMPI_SUCCESS;
        return code == OMPI_SUCCESS && origin_bytes ? put_and_wait(origin, target) : code;
    }

    ompi_datatype_t *element = ompi_datatype_get_single_predefined_type_from_args(target.type);
    if (!element) return MPI_ERR_TYPE;
    size_t size = element->super.size, extent = element->super.ub - element->super.lb, count = target_bytes / size;
    bool is_array = origin.type == element;
    char *room = count <= INT_MAX ? malloc((is_array ? 1 : 2) * count * extent) : NULL;
    if (!room) return OMPI_ERR_NOT_SUPPORTED;
    data_t current = {room, count, element};
    data_t operands = is_array ? origin : (data_t){room + count * extent, origin_bytes / size, element};

    int code = is_array ? OMPI_SUCCESS : copy_data(origin, operands);
    if (code == OMPI_SUCCESS) code = get_and_wait(current, target);
    if (code == OMPI_SUCCESS && result.type) code = copy_data(current, result);
    if (code == OMPI_SUCCESS) {
        if (replaces) memcpy(room, operands.address, (operands.count - 1) * extent + element->super.true_ub);
        else ompi_op_reduce(op, operands.address, room, operands.count, element);
        code = put_and_wait(current, target);
    }
    free(room);
    return code;
}

#endif

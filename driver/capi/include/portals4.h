/*
 * The Portals 4.3 interface of Portcullis. Link with -lportals.
 *
 * Types, constants and functions are binary-compatible with Sandia's 4.3 library.
 *
 * Every function is thread-safe. Unless its comment says otherwise, a function returns
 *   PTL_OK           on success,
 *   PTL_NO_INIT      before PtlInit, after the last PtlFini, or in a forked child,
 *   PTL_ARG_INVALID  for a null pointer, a handle that is stale or of the wrong kind, an unknown
 *                    option bit, or a value out of range.
 * A call that fails changes nothing. Run with PORTCULLIS_LOG=warn to be told why it failed.
 */
#ifndef PORTALS4_H
#define PORTALS4_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Return codes ---- */

enum ptl_retvals {
    PTL_OK = 0,
    PTL_ARG_INVALID = 1,
    PTL_CT_NONE_REACHED = 2, /* the time-out passed first */
    PTL_EQ_DROPPED = 3,      /* here is an event, but a full queue lost others */
    PTL_EQ_EMPTY = 4,        /* no event came in time */
    PTL_FAIL = 5,            /* the system or the adapter failed; the log says how */
    PTL_IGNORED = 6,         /* the map was already set */
    PTL_IN_USE = 7,          /* an operation still needs the object */
    PTL_LIST_TOO_LONG = 8,   /* never returned: as in Sandia's library, that is PTL_NO_SPACE */
    PTL_NO_INIT = 9,
    PTL_NO_SPACE = 10,       /* past a limit of the interface, or out of memory */
    PTL_PID_IN_USE = 11,
    PTL_PT_FULL = 12,        /* every table index is taken */
    PTL_PT_EQ_NEEDED = 13,   /* flow control needs an event queue */
    PTL_PT_IN_USE = 14,      /* the index is taken, or still has entries */
    PTL_ABORTED = 15,        /* PtlAbort was called */
    PTL_INTERRUPTED = 16     /* never returned: Portals 4.3 dropped it, and Open MPI still names it */
};
#define PTL_STATUS_LAST 15

/* ---- Basic types ---- */

typedef uint64_t ptl_size_t;
typedef uint64_t ptl_match_bits_t;
typedef uint64_t ptl_hdr_data_t;      /* eight bytes that travel from a put to its target's event */
typedef uint32_t ptl_pt_index_t;
typedef uint32_t ptl_nid_t;           /* a host: its IPv4 address */
typedef uint32_t ptl_pid_t;           /* a process on that host */
typedef uint32_t ptl_rank_t;
typedef uint32_t ptl_uid_t;
typedef unsigned int ptl_time_t;      /* milliseconds */
typedef unsigned int ptl_interface_t;

#define PTL_SIZE_MAX ((ptl_size_t)0xffffffffffffffffULL)
#define PTL_TIME_FOREVER ((ptl_time_t)0xffffffff)
#define PTL_IFACE_DEFAULT ((ptl_interface_t)0xffffffff)
#define PTL_PT_ANY ((ptl_pt_index_t)0xffffffff)
#define PTL_UID_ANY ((ptl_uid_t)0xffffffff)
#define PTL_RANK_ANY ((ptl_rank_t)0xffffffff)
#define PTL_NID_ANY ((ptl_nid_t)0xffff)
#define PTL_PID_ANY ((ptl_pid_t)0xffff)
#define PTL_PID_MAX ((ptl_pid_t)1024) /* a pid that you choose is below this */

/* A peer: by rank on a logical interface, by address on a physical one. */
typedef union {
    ptl_rank_t rank;
    struct {
        ptl_nid_t nid;
        ptl_pid_t pid;
    } phys;
} ptl_process_t;

/* ---- Handles ---- */

typedef uint32_t ptl_handle_any_t;
typedef ptl_handle_any_t ptl_handle_ni_t; /* network interface */
typedef ptl_handle_any_t ptl_handle_eq_t; /* event queue */
typedef ptl_handle_any_t ptl_handle_ct_t; /* counter */
typedef ptl_handle_any_t ptl_handle_md_t; /* memory descriptor */
typedef ptl_handle_any_t ptl_handle_le_t; /* list entry */
typedef ptl_handle_any_t ptl_handle_me_t; /* match entry */

#define PTL_EQ_NONE ((ptl_handle_eq_t)0x3fffffff)
#define PTL_CT_NONE ((ptl_handle_ct_t)0x5fffffff)
#define PTL_INVALID_HANDLE ((ptl_handle_any_t)0xffffffff)

/* Returns non-zero if the two are the same handle, else zero. It never fails. */
int PtlHandleIsEqual(ptl_handle_any_t handle1, ptl_handle_any_t handle2);

/* ---- The library ---- */

/* Call it before anything else. Calls nest. */
int PtlInit(void);

/* Undoes one PtlInit. The last closes every interface that is still open. */
void PtlFini(void);

/* Makes PtlEQWait, PtlEQPoll, PtlCTWait and PtlCTPoll return PTL_ABORTED in every thread, both
 * those in progress and those called later, until the last PtlFini. */
void PtlAbort(void);

/* ---- Network interfaces ---- */

/* Options of PtlNIInit: one of each pair. */
#define PTL_NI_MATCHING (1 << 0)    /* targets append match entries */
#define PTL_NI_NO_MATCHING (1 << 1) /* targets append list entries */
#define PTL_NI_LOGICAL (1 << 2)     /* peers are ranks; see PtlSetMap */
#define PTL_NI_PHYSICAL (1 << 3)    /* peers are addresses */
#define PTL_NI_INIT_OPTIONS_MASK 0xf

/* Bits of ptl_ni_limits_t.features. */
#define PTL_TARGET_BIND_INACCESSIBLE (1 << 0) /* an entry may span unmapped memory */
#define PTL_TOTAL_DATA_ORDERING (1 << 1)      /* the bytes of a short message land in order */
#define PTL_COHERENT_ATOMICS (1 << 2)         /* atomics are atomic against the processor's own */

typedef struct {
    int max_entries;
    int max_unexpected_headers;
    int max_mds;
    int max_cts;
    int max_eqs;
    int max_pt_index;                 /* the highest index, not their number */
    int max_iovecs;
    int max_list_size;                /* entries on one table index */
    int max_triggered_ops;            /* pending at once */
    ptl_size_t max_msg_size;
    ptl_size_t max_atomic_size;
    ptl_size_t max_fetch_atomic_size;
    ptl_size_t max_waw_ordered_size;  /* writes up to this long land after earlier writes */
    ptl_size_t max_war_ordered_size;  /* ... and after earlier reads */
    ptl_size_t max_volatile_size;     /* the longest put from a PTL_MD_VOLATILE descriptor */
    unsigned int features;
} ptl_ni_limits_t;

/* Opens one of the four kinds of interface. All four share one address. Opening a kind that is
 * open gives the same handle and limits again. `desired` and `actual` may be null; a limit beyond
 * what is possible is lowered. Also returns PTL_PID_IN_USE, PTL_NO_SPACE or PTL_FAIL. */
int PtlNIInit(ptl_interface_t iface, unsigned int options, ptl_pid_t pid, const ptl_ni_limits_t *desired,
              ptl_ni_limits_t *actual, ptl_handle_ni_t *ni_handle);

/* Undoes one PtlNIInit. The last frees every object of the interface. */
int PtlNIFini(ptl_handle_ni_t ni_handle);

typedef enum {
    PTL_SR_DROP_COUNT = 0,            /* messages that found no entry */
    PTL_SR_PERMISSION_VIOLATIONS = 1, /* ... that came from the wrong user */
    PTL_SR_OPERATION_VIOLATIONS = 2   /* ... that asked what their entry does not allow */
} ptl_sr_index_t;
#define PTL_SR_LAST 3
typedef int ptl_sr_value_t;

/* Reads a status register. */
int PtlNIStatus(ptl_handle_ni_t ni_handle, ptl_sr_index_t status_register, ptl_sr_value_t *status);

/* Finds the interface that owns an object. */
int PtlNIHandle(ptl_handle_any_t handle, ptl_handle_ni_t *ni_handle);

/* Gives a logical interface the address of each rank. Returns PTL_IGNORED if it already has them. */
int PtlSetMap(ptl_handle_ni_t ni_handle, ptl_size_t map_size, const ptl_process_t *mapping);

/* Copies out at most `map_size` addresses, and tells how many ranks there are.
 * Returns PTL_NO_SPACE before PtlSetMap. */
int PtlGetMap(ptl_handle_ni_t ni_handle, ptl_size_t map_size, ptl_process_t *mapping,
              ptl_size_t *actual_map_size);

/* The user id that this process's messages carry. */
int PtlGetUid(ptl_handle_ni_t ni_handle, ptl_uid_t *uid);

/* This process as the interface's peers name it: a rank or an address. */
int PtlGetId(ptl_handle_ni_t ni_handle, ptl_process_t *id);

/* This process's address, on any kind of interface and before any map. */
int PtlGetPhysId(ptl_handle_ni_t ni_handle, ptl_process_t *id);

/* ---- The portal table ---- */

#define PTL_PT_ONLY_USE_ONCE (1 << 0)   /* a promise: every priority entry is use-once */
#define PTL_PT_FLOWCTRL (1 << 1)        /* disable the index when it runs out of anything */
#define PTL_PT_ONLY_TRUNCATE (1 << 2)   /* a promise: no entry has PTL_ME_NO_TRUNCATE */
#define PTL_PT_MATCH_UNORDERED (1 << 3) /* a permission, not needed here: matching stays in order */
#define PTL_PT_ALLOC_DISABLED (1 << 4)  /* start disabled */
#define PTL_PT_ALLOC_OPTIONS_MASK 0x1f

/* Takes a table index, or the lowest free one for PTL_PT_ANY. Its entries report to `eq_handle`,
 * which may be PTL_EQ_NONE. Also returns PTL_PT_FULL, PTL_PT_IN_USE or PTL_PT_EQ_NEEDED. */
int PtlPTAlloc(ptl_handle_ni_t ni_handle, unsigned int options, ptl_handle_eq_t eq_handle,
               ptl_pt_index_t pt_index_req, ptl_pt_index_t *pt_index);

/* Gives an index back. Returns PTL_PT_IN_USE while it has entries. */
int PtlPTFree(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index);

/* Refuses later messages with PTL_NI_PT_DISABLED, and waits for those already accepted. */
int PtlPTDisable(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index);

/* Accepts messages again. */
int PtlPTEnable(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index);

/* ---- Memory descriptors: the initiator's memory ---- */

/* For descriptors and entries: `start` points at `length` of these, which act as one buffer. */
#define PTL_IOVEC (1 << 0)
typedef struct {
    void *iov_base;
    ptl_size_t iov_len;
} ptl_iovec_t;

#define PTL_MD_EVENT_CT_SEND (1 << 1)         /* count SEND events */
#define PTL_MD_EVENT_CT_REPLY (1 << 2)        /* count REPLY events */
#define PTL_MD_EVENT_CT_ACK (1 << 3)          /* count ACK events */
#define PTL_MD_UNORDERED (1 << 4)             /* a permission to reorder */
#define PTL_MD_EVENT_SUCCESS_DISABLE (1 << 5) /* queue only failures */
#define PTL_MD_VOLATILE (1 << 6)              /* the buffer is free on return; see max_volatile_size */
#define PTL_MD_EVENT_SEND_DISABLE (1 << 7)    /* queue no SEND events */
#define PTL_MD_UNRELIABLE (1 << 8)            /* a permission to lose messages */
#define PTL_MD_EVENT_CT_BYTES (1 << 14)       /* count bytes, not operations */
#define PTL_MD_OPTIONS_MASK 0x41ff

/* A null `start` and a `length` of PTL_SIZE_MAX describe all of memory: offsets are then addresses. */
typedef struct {
    void *start;
    ptl_size_t length;
    unsigned int options;
    ptl_handle_eq_t eq_handle; /* or PTL_EQ_NONE */
    ptl_handle_ct_t ct_handle; /* or PTL_CT_NONE */
} ptl_md_t;

/* Makes a descriptor. Also returns PTL_NO_SPACE. */
int PtlMDBind(ptl_handle_ni_t ni_handle, const ptl_md_t *md, ptl_handle_md_t *md_handle);

/* Frees a descriptor. Returns PTL_IN_USE while an operation or a trigger still needs its memory. */
int PtlMDRelease(ptl_handle_md_t md_handle);

/* ---- Entries: the target's memory ---- */

typedef unsigned char ptl_list_t;
#define PTL_PRIORITY_LIST 0 /* searched first */
#define PTL_OVERFLOW_LIST 1 /* catches the rest, and keeps their headers for later priority entries */

typedef unsigned char ptl_search_op_t;
#define PTL_SEARCH_ONLY 0   /* report unexpected headers, and leave them */
#define PTL_SEARCH_DELETE 1 /* take them, as an append would */

#define PTL_ME_OP_PUT (1 << 1)                 /* allow puts and atomics */
#define PTL_ME_OP_GET (1 << 2)                 /* allow gets; fetching atomics need both */
#define PTL_ME_USE_ONCE (1 << 3)               /* unlink after one message */
#define PTL_ME_UNEXPECTED_HDR_DISABLE (1 << 4) /* on the overflow list, keep no headers */
#define PTL_ME_IS_ACCESSIBLE (1 << 5)          /* a promise: all of the memory is mapped */
#define PTL_ME_EVENT_LINK_DISABLE (1 << 6)     /* queue no LINK event */
#define PTL_ME_EVENT_COMM_DISABLE (1 << 7)     /* queue no PUT, GET, ATOMIC or SEARCH events */
#define PTL_ME_EVENT_FLOWCTRL_DISABLE (1 << 8) /* queue no PT_DISABLED event */
#define PTL_ME_EVENT_SUCCESS_DISABLE (1 << 9)  /* of messages, queue only failures */
#define PTL_ME_EVENT_OVER_DISABLE (1 << 10)    /* queue no *_OVERFLOW events */
#define PTL_ME_EVENT_UNLINK_DISABLE (1 << 11)  /* queue no AUTO_UNLINK or AUTO_FREE events */
#define PTL_ME_EVENT_CT_COMM (1 << 12)         /* count messages */
#define PTL_ME_EVENT_CT_OVERFLOW (1 << 13)     /* count unexpected headers taken */
#define PTL_ME_EVENT_CT_BYTES (1 << 14)        /* count bytes, not operations */
#define PTL_ME_MANAGE_LOCAL (1 << 15)          /* pack messages one after another; see min_free */
#define PTL_ME_NO_TRUNCATE (1 << 16)           /* do not match a message that would not fit */
#define PTL_ME_MAY_ALIGN (1 << 17)             /* a permission to leave gaps between packed messages */
#define PTL_ME_LOCAL_INC_UH_RLENGTH (1 << 18)  /* leave room for each unexpected message taken */
#define PTL_ME_APPEND_OPTIONS_MASK 0x7ffff
#define PTL_ME_ACK_DISABLE 0 /* no effect: Portals 4.3 dropped it, and Open MPI still names it */

#define PTL_LE_OP_PUT PTL_ME_OP_PUT
#define PTL_LE_OP_GET PTL_ME_OP_GET
#define PTL_LE_USE_ONCE PTL_ME_USE_ONCE
#define PTL_LE_UNEXPECTED_HDR_DISABLE PTL_ME_UNEXPECTED_HDR_DISABLE
#define PTL_LE_IS_ACCESSIBLE PTL_ME_IS_ACCESSIBLE
#define PTL_LE_EVENT_LINK_DISABLE PTL_ME_EVENT_LINK_DISABLE
#define PTL_LE_EVENT_COMM_DISABLE PTL_ME_EVENT_COMM_DISABLE
#define PTL_LE_EVENT_FLOWCTRL_DISABLE PTL_ME_EVENT_FLOWCTRL_DISABLE
#define PTL_LE_EVENT_SUCCESS_DISABLE PTL_ME_EVENT_SUCCESS_DISABLE
#define PTL_LE_EVENT_OVER_DISABLE PTL_ME_EVENT_OVER_DISABLE
#define PTL_LE_EVENT_UNLINK_DISABLE PTL_ME_EVENT_UNLINK_DISABLE
#define PTL_LE_EVENT_CT_COMM PTL_ME_EVENT_CT_COMM
#define PTL_LE_EVENT_CT_OVERFLOW PTL_ME_EVENT_CT_OVERFLOW
#define PTL_LE_EVENT_CT_BYTES PTL_ME_EVENT_CT_BYTES
#define PTL_LE_APPEND_OPTIONS_MASK 0x7fff

/* An entry of a non-matching interface. The first on its list takes every message. */
typedef struct {
    void *start;
    ptl_size_t length;
    ptl_handle_ct_t ct_handle; /* or PTL_CT_NONE */
    ptl_uid_t uid;             /* the user who may reach it, or PTL_UID_ANY */
    unsigned int options;
} ptl_le_t;

/* An entry of a matching interface. */
typedef struct {
    void *start;
    ptl_size_t length;
    ptl_handle_ct_t ct_handle;
    ptl_uid_t uid;
    unsigned int options;
    ptl_process_t match_id;       /* the sender, or PTL_RANK_ANY, PTL_NID_ANY, PTL_PID_ANY */
    ptl_match_bits_t match_bits;
    ptl_match_bits_t ignore_bits; /* set bits are not compared */
    ptl_size_t min_free;          /* with PTL_ME_MANAGE_LOCAL: unlink once less is left; 0 for never */
} ptl_me_t;

/* Adds an entry at the end of a list. A priority entry first takes the unexpected headers that it
 * matches. Its events carry `user_ptr`. Also returns PTL_NO_SPACE. */
int PtlLEAppend(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index, const ptl_le_t *le, ptl_list_t ptl_list,
                void *user_ptr, ptl_handle_le_t *le_handle);
int PtlMEAppend(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index, const ptl_me_t *me, ptl_list_t ptl_list,
                void *user_ptr, ptl_handle_me_t *me_handle);

/* Removes an entry. Returns PTL_IN_USE while a message or an unexpected header needs it, and
 * PTL_ARG_INVALID once it has unlinked itself. */
int PtlLEUnlink(ptl_handle_le_t le_handle);
int PtlMEUnlink(ptl_handle_me_t me_handle);

/* Looks among the unexpected headers, and links nothing. The answer comes as events. */
int PtlLESearch(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index, const ptl_le_t *le,
                ptl_search_op_t ptl_search_op, void *user_ptr);
int PtlMESearch(ptl_handle_ni_t ni_handle, ptl_pt_index_t pt_index, const ptl_me_t *me,
                ptl_search_op_t ptl_search_op, void *user_ptr);

/* ---- Counters ---- */

typedef struct {
    ptl_size_t success;
    ptl_size_t failure;
} ptl_ct_event_t;

/* Taken by no function: see PTL_MD_EVENT_CT_BYTES and PTL_ME_EVENT_CT_BYTES. */
typedef enum { PTL_CT_OPERATION = 0, PTL_CT_BYTE = 1 } ptl_ct_type_t;

/* Makes a counter at zero. Also returns PTL_NO_SPACE. */
int PtlCTAlloc(ptl_handle_ni_t ni_handle, ptl_handle_ct_t *ct_handle);

/* Frees a counter, with the triggered operations that wait on it. */
int PtlCTFree(ptl_handle_ct_t ct_handle);

/* Discards the triggered operations that wait on a counter. */
int PtlCTCancelTriggered(ptl_handle_ct_t ct_handle);

/* Reads a counter. */
int PtlCTGet(ptl_handle_ct_t ct_handle, ptl_ct_event_t *event);

/* Waits until there are `test` successes, or any failure. Also returns PTL_ABORTED. */
int PtlCTWait(ptl_handle_ct_t ct_handle, ptl_size_t test, ptl_ct_event_t *event);

/* The same for the first of `size` counters of one interface, whose position goes to `which`.
 * Also returns PTL_CT_NONE_REACHED or PTL_ABORTED. */
int PtlCTPoll(const ptl_handle_ct_t *ct_handles, const ptl_size_t *tests, unsigned int size,
              ptl_time_t timeout, ptl_ct_event_t *event, unsigned int *which);

/* Overwrites a counter. */
int PtlCTSet(ptl_handle_ct_t ct_handle, ptl_ct_event_t new_ct);

/* Adds to the successes or to the failures, but not to both. */
int PtlCTInc(ptl_handle_ct_t ct_handle, ptl_ct_event_t increment);

/* ---- Moving data ----
 *
 * These start an operation and return. Its outcome, failure included, comes as events on the
 * descriptor's queue and counter, which carry `user_ptr`. */

typedef unsigned char ptl_ack_req_t;
#define PTL_NO_ACK_REQ 0
#define PTL_ACK_REQ 1    /* a full ACK event */
#define PTL_CT_ACK_REQ 2 /* only a count */
#define PTL_OC_ACK_REQ 3 /* only a count of operations that the target has dealt with */

/* Writes to the entry that matches at the target. SEND tells that the buffer is free again. */
int PtlPut(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length, ptl_ack_req_t ack_req,
           ptl_process_t target_id, ptl_pt_index_t pt_index, ptl_match_bits_t match_bits,
           ptl_size_t remote_offset, void *user_ptr, ptl_hdr_data_t hdr_data);

/* Reads from the entry that matches at the target. REPLY tells that the data is here. */
int PtlGet(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length, ptl_process_t target_id,
           ptl_pt_index_t pt_index, ptl_match_bits_t match_bits, ptl_size_t remote_offset, void *user_ptr);

typedef unsigned char ptl_op_t;
#define PTL_MIN 0       /* not for complex types */
#define PTL_MAX 1       /* not for complex types */
#define PTL_SUM 2
#define PTL_PROD 3
#define PTL_LOR 4       /* from here to PTL_BXOR: integers only */
#define PTL_LAND 5
#define PTL_BOR 6
#define PTL_BAND 7
#define PTL_LXOR 8
#define PTL_BXOR 9
#define PTL_SWAP 10     /* from here on: PtlSwap only */
#define PTL_CSWAP 11    /* swap if operand == target; from here on: one element only */
#define PTL_CSWAP_NE 12 /* ... if operand != target */
#define PTL_CSWAP_LE 13 /* ... if operand <= target; from here on: not for complex types */
#define PTL_CSWAP_LT 14 /* ... if operand < target */
#define PTL_CSWAP_GE 15 /* ... if operand >= target */
#define PTL_CSWAP_GT 16 /* ... if operand > target */
#define PTL_MSWAP 17    /* swap the bits that are set in the operand; integers only */
#define PTL_OP_LAST 18

typedef unsigned char ptl_datatype_t;
#define PTL_INT8_T 0
#define PTL_UINT8_T 1
#define PTL_INT16_T 2
#define PTL_UINT16_T 3
#define PTL_INT32_T 4
#define PTL_UINT32_T 5
#define PTL_FLOAT 6
#define PTL_INT64_T 7
#define PTL_UINT64_T 8
#define PTL_DOUBLE 9
#define PTL_FLOAT_COMPLEX 10
#define PTL_DOUBLE_COMPLEX 11
#define PTL_LONG_DOUBLE 12
#define PTL_LONG_DOUBLE_COMPLEX 13
#define PTL_DATATYPE_LAST 14

/* A put that combines with the target's elements. `length` is in bytes. */
int PtlAtomic(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length, ptl_ack_req_t ack_req,
              ptl_process_t target_id, ptl_pt_index_t pt_index, ptl_match_bits_t match_bits,
              ptl_size_t remote_offset, void *user_ptr, ptl_hdr_data_t hdr_data, ptl_op_t operation,
              ptl_datatype_t datatype);

/* An atomic that also brings the target's old elements to `get_md_handle`. */
int PtlFetchAtomic(ptl_handle_md_t get_md_handle, ptl_size_t local_get_offset, ptl_handle_md_t put_md_handle,
                   ptl_size_t local_put_offset, ptl_size_t length, ptl_process_t target_id,
                   ptl_pt_index_t pt_index, ptl_match_bits_t match_bits, ptl_size_t remote_offset,
                   void *user_ptr, ptl_hdr_data_t hdr_data, ptl_op_t operation, ptl_datatype_t datatype);

/* A fetching atomic for the swaps. `operand` is one element, read during the call; PTL_SWAP needs none. */
int PtlSwap(ptl_handle_md_t get_md_handle, ptl_size_t local_get_offset, ptl_handle_md_t put_md_handle,
            ptl_size_t local_put_offset, ptl_size_t length, ptl_process_t target_id, ptl_pt_index_t pt_index,
            ptl_match_bits_t match_bits, ptl_size_t remote_offset, void *user_ptr, ptl_hdr_data_t hdr_data,
            const void *operand, ptl_op_t operation, ptl_datatype_t datatype);

/* Makes the atomics that have completed on this process's memory visible to the calling thread. */
int PtlAtomicSync(void);

/* Operations started between these two reach the adapter together. Bundles nest. */
int PtlStartBundle(ptl_handle_ni_t ni_handle);
int PtlEndBundle(ptl_handle_ni_t ni_handle);

/* ---- Triggered operations ----
 *
 * Each is the operation of the same name, held until the successes and failures of `trig_ct_handle`
 * add up to `threshold`. It then runs with no call from the application, and reads its buffer at
 * that moment. Lower thresholds run first; equal ones run in the order of the calls.
 * Each also returns PTL_NO_SPACE, past max_triggered_ops. */

int PtlTriggeredPut(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length,
                    ptl_ack_req_t ack_req, ptl_process_t target_id, ptl_pt_index_t pt_index,
                    ptl_match_bits_t match_bits, ptl_size_t remote_offset, void *user_ptr,
                    ptl_hdr_data_t hdr_data, ptl_handle_ct_t trig_ct_handle, ptl_size_t threshold);

int PtlTriggeredGet(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length,
                    ptl_process_t target_id, ptl_pt_index_t pt_index, ptl_match_bits_t match_bits,
                    ptl_size_t remote_offset, void *user_ptr, ptl_handle_ct_t trig_ct_handle,
                    ptl_size_t threshold);

int PtlTriggeredAtomic(ptl_handle_md_t md_handle, ptl_size_t local_offset, ptl_size_t length,
                       ptl_ack_req_t ack_req, ptl_process_t target_id, ptl_pt_index_t pt_index,
                       ptl_match_bits_t match_bits, ptl_size_t remote_offset, void *user_ptr,
                       ptl_hdr_data_t hdr_data, ptl_op_t operation, ptl_datatype_t datatype,
                       ptl_handle_ct_t trig_ct_handle, ptl_size_t threshold);

int PtlTriggeredFetchAtomic(ptl_handle_md_t get_md_handle, ptl_size_t local_get_offset,
                            ptl_handle_md_t put_md_handle, ptl_size_t local_put_offset, ptl_size_t length,
                            ptl_process_t target_id, ptl_pt_index_t pt_index, ptl_match_bits_t match_bits,
                            ptl_size_t remote_offset, void *user_ptr, ptl_hdr_data_t hdr_data,
                            ptl_op_t operation, ptl_datatype_t datatype, ptl_handle_ct_t trig_ct_handle,
                            ptl_size_t threshold);

int PtlTriggeredSwap(ptl_handle_md_t get_md_handle, ptl_size_t local_get_offset,
                     ptl_handle_md_t put_md_handle, ptl_size_t local_put_offset, ptl_size_t length,
                     ptl_process_t target_id, ptl_pt_index_t pt_index, ptl_match_bits_t match_bits,
                     ptl_size_t remote_offset, void *user_ptr, ptl_hdr_data_t hdr_data, const void *operand,
                     ptl_op_t operation, ptl_datatype_t datatype, ptl_handle_ct_t trig_ct_handle,
                     ptl_size_t threshold);

int PtlTriggeredCTInc(ptl_handle_ct_t ct_handle, ptl_ct_event_t increment, ptl_handle_ct_t trig_ct_handle,
                      ptl_size_t threshold);

int PtlTriggeredCTSet(ptl_handle_ct_t ct_handle, ptl_ct_event_t new_ct, ptl_handle_ct_t trig_ct_handle,
                      ptl_size_t threshold);

/* ---- Events ---- */

/* An *_OVERFLOW event tells a priority entry, or a deleting search, of a message that came before it. */
typedef unsigned char ptl_event_kind_t;
#define PTL_EVENT_GET 0
#define PTL_EVENT_GET_OVERFLOW 1
#define PTL_EVENT_PUT 2
#define PTL_EVENT_PUT_OVERFLOW 3
#define PTL_EVENT_ATOMIC 4
#define PTL_EVENT_ATOMIC_OVERFLOW 5
#define PTL_EVENT_FETCH_ATOMIC 6
#define PTL_EVENT_FETCH_ATOMIC_OVERFLOW 7
#define PTL_EVENT_REPLY 8        /* at the initiator: fetched data has arrived */
#define PTL_EVENT_SEND 9         /* at the initiator: the buffer is free */
#define PTL_EVENT_ACK 10         /* at the initiator: the target has the data */
#define PTL_EVENT_PT_DISABLED 11 /* flow control disabled the index */
#define PTL_EVENT_LINK 12        /* an entry is on its list */
#define PTL_EVENT_AUTO_UNLINK 13 /* an entry was used up */
#define PTL_EVENT_AUTO_FREE 14   /* no header points into a used-up overflow entry any more */
#define PTL_EVENT_SEARCH 15

typedef unsigned char ptl_ni_fail_t;
#define PTL_NI_OK 0
#define PTL_NI_UNDELIVERABLE 1  /* the peer is unreachable or dead */
#define PTL_NI_DROPPED 2        /* no entry matched */
#define PTL_NI_PT_DISABLED 3
#define PTL_NI_PERM_VIOLATION 4 /* the entry is another user's */
#define PTL_NI_OP_VIOLATION 5   /* the entry does not allow the operation */
#define PTL_NI_NO_MATCH 6       /* a search found nothing, or nothing more */
#define PTL_NI_SEGV 7           /* the memory is not accessible */

typedef struct {
    void *start;              /* where the message lies, at the target */
    void *user_ptr;
    ptl_hdr_data_t hdr_data;
    ptl_match_bits_t match_bits;
    ptl_size_t rlength;       /* bytes asked for */
    ptl_size_t mlength;       /* bytes moved */
    ptl_size_t remote_offset; /* at the target, the offset asked for; at the initiator, the one used */
    ptl_process_t initiator;
    ptl_uid_t uid;
    ptl_pt_index_t pt_index;
    ptl_event_kind_t type;
    ptl_list_t ptl_list;      /* in ACK and REPLY: the list on which the message matched */
    ptl_ni_fail_t ni_fail_type;
    ptl_op_t atomic_operation;
    ptl_datatype_t atomic_type;
} ptl_event_t;

/* Makes a queue for `count` events. Also returns PTL_NO_SPACE. */
int PtlEQAlloc(ptl_handle_ni_t ni_handle, ptl_size_t count, ptl_handle_eq_t *eq_handle);

/* Frees a queue, with the events in it. */
int PtlEQFree(ptl_handle_eq_t eq_handle);

/* Takes the oldest event. Also returns PTL_EQ_EMPTY or PTL_EQ_DROPPED. */
int PtlEQGet(ptl_handle_eq_t eq_handle, ptl_event_t *event);

/* Waits for an event. Also returns PTL_EQ_DROPPED or PTL_ABORTED. */
int PtlEQWait(ptl_handle_eq_t eq_handle, ptl_event_t *event);

/* Waits for an event on any of `size` queues of one interface, whose position goes to `which`.
 * Also returns PTL_EQ_EMPTY, PTL_EQ_DROPPED or PTL_ABORTED. */
int PtlEQPoll(const ptl_handle_eq_t *eq_handles, unsigned int size, ptl_time_t timeout, ptl_event_t *event,
              unsigned int *which);

#ifdef __cplusplus
}
#endif

#endif

//! Completions.

use std::fmt;

use crate::ReceiveRequest;

/// How a request ended. The values are those of `ibv_wc_status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    /// It succeeded.
    pub const SUCCESS: Self = Self(0);
    /// The message was longer than the receive.
    pub const LOCAL_LENGTH: Self = Self(1);
    /// The queue pair could not carry the request out.
    pub const LOCAL_OPERATION: Self = Self(2);
    /// The local key does not cover the memory.
    pub const LOCAL_PROTECTION: Self = Self(4);
    /// The queue pair was already in the error state.
    pub const FLUSHED: Self = Self(5);
    /// The peer cannot serve such a request.
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    /// The remote key does not cover the memory.
    pub const REMOTE_ACCESS: Self = Self(10);
    /// The peer could not finish the request, as when the memory of its receive is gone.
    pub const REMOTE_OPERATION: Self = Self(11);
    /// The peer did not answer.
    pub const RETRIES_EXCEEDED: Self = Self(12);
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&crate::hardware::status_text(*self))
    }
}

/// The end of a request. It has the layout of `ibv_wc`, so that a provider fills it in place.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Completion {
    id: u64,
    status: Status,
    _opcode: u32,
    _vendor_error: u32,
    length: u32,
    immediate: u32,
    queue_pair: u32,
    _source: u32,
    flags: u32,
    _addressing: [u16; 3],
}

const _: () = {
    use std::mem::offset_of;

    use ibverbs_sys::ibv_wc;
    assert!(
        size_of::<Completion>() == size_of::<ibv_wc>() && align_of::<Completion>() == align_of::<ibv_wc>()
    );
    assert!(offset_of!(Completion, immediate) == offset_of!(ibv_wc, imm_data));
    assert!(offset_of!(Completion, queue_pair) == offset_of!(ibv_wc, qp_num));
    assert!(offset_of!(Completion, flags) == offset_of!(ibv_wc, wc_flags));
};

impl Completion {
    const WITH_IMMEDIATE: u32 = ibverbs_sys::ibv_wc_flags::IBV_WC_WITH_IMM.0;

    /// A completion without data, for an adapter to report.
    pub fn new(id: u64, queue_pair: u32, status: Status) -> Self {
        Self { id, queue_pair, status, ..Self::default() }
    }

    /// The same completion, for a message that was received.
    pub fn with_message(self, length: u32, immediate: Option<u32>) -> Self {
        let flags = if immediate.is_some() { Self::WITH_IMMEDIATE } else { 0 };
        Self { length, flags, immediate: immediate.unwrap_or(0).to_be(), ..self }
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }

    /// The number of the queue pair that it belongs to.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.queue_pair
    }

    /// The [`ReceiveRequest::id`], if this ends a receive.
    #[inline]
    pub fn receive_id(&self) -> Option<u32> {
        (self.id & ReceiveRequest::MARK != 0).then_some(self.id as u32)
    }

    /// The bytes that a successful receive took.
    #[inline]
    pub fn length(&self) -> usize {
        self.length as usize
    }

    /// The value that came with a successful receive, if one did.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & Self::WITH_IMMEDIATE != 0).then_some(u32::from_be(self.immediate))
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }
}

//! The memory of a collective, and the arithmetic on it. This is the only `unsafe` of the collectives.

#![allow(unsafe_code)]

use super::schedule::{AREAS, Area, Span};
use crate::Buffer;
use crate::portals::arithmetic::Vectors;

/// How much of a shared buffer is combined at once: whole elements, which stay in the nearest cache.
const PIECE: usize = 4096;

/// What a caller brings.
pub(super) struct Memory {
    input: Buffer,
    output: Buffer,
    /// Whether the program may touch it meanwhile, through a clone.
    is_shared: bool,
}

impl Memory {
    pub fn shared(input: Buffer, output: Buffer) -> Self {
        Self { input, output, is_shared: true }
    }

    /// The slices of a blocking call, which must not return or unwind until its collective has let go of them.
    /// [`Caller::run`](super::requests::Caller::run), its only user, sees to that.
    #[inline(always)]
    pub fn borrowed(input: &[u8], output: &mut [u8]) -> Self {
        // SAFETY: both stay borrowed until the collective has let go, and no step writes the input.
        let (input, output) = unsafe {
            let input = Buffer::from_raw_parts(input.as_ptr().cast_mut(), input.len());
            (input, Buffer::from_raw_parts(output.as_mut_ptr(), output.len()))
        };
        Self { input, output, is_shared: false }
    }
}

/// An operand.
#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Span(Span),
    Frame(&'a [u8]),
}

#[derive(Default)]
pub(super) struct Areas {
    buffers: [Buffer; AREAS],
    is_shared: bool,
}

impl Areas {
    /// Takes the library's own areas.
    pub fn new(room: [usize; AREAS]) -> crate::Result<Self> {
        let mut areas = Self::default();
        for (buffer, length) in areas.buffers.iter_mut().zip(room).filter(|&(_, length)| length > 0) {
            *buffer = Buffer::zeroed(length)?;
        }
        Ok(areas)
    }

    #[inline(always)]
    pub fn bind(&mut self, Memory { input, output, is_shared }: Memory) {
        (self.buffers[Area::Input as usize], self.buffers[Area::Output as usize]) = (input, output);
        self.is_shared = is_shared;
    }

    /// Gives up its shares in the caller's buffers.
    #[inline(always)]
    pub fn unbind(&mut self) {
        if self.is_shared {
            self.bind(Memory::shared(Buffer::empty(), Buffer::empty()));
        }
    }

    #[inline(always)]
    pub fn of(&self, area: Area) -> &Buffer {
        &self.buffers[area as usize]
    }

    pub fn part(&self, span: Span) -> Buffer {
        self.of(span.area).part(span.offset, span.length)
    }

    #[inline(always)]
    pub fn read(&self, span: Span, target: &mut [u8]) {
        self.of(span.area).copy_out(span.offset, target);
    }

    #[inline(always)]
    pub fn write(&self, span: Span, source: &[u8]) {
        self.of(span.area).copy_in(span.offset, source);
    }

    #[inline(always)]
    pub fn copy(&self, into: Span, from: Span) {
        self.of(into.area).copy_range(into.offset, self.of(from.area), from.offset, into.length);
    }

    #[inline(always)]
    fn address(&self, span: Span, length: usize) -> *mut u8 {
        let buffer = self.of(span.area);
        assert!(buffer.covers(span.offset, length));
        buffer.contiguous().expect("only shared buffers are gathered").wrapping_add(span.offset)
    }

    #[inline(always)]
    fn operand(&self, term: Term<'_>, length: usize) -> *const u8 {
        match term {
            Term::Span(span) => self.address(span, length),
            Term::Frame(frame) => frame[..length].as_ptr(),
        }
    }

    /// Lets `compute` make `into` from two terms of its length.
    #[inline(always)]
    pub fn compute(&self, into: Span, terms: [Term<'_>; 2], compute: impl Fn(Vectors<'_>)) {
        if self.is_shared {
            return self.compute_in_copies(into, terms, &compute);
        }
        let operands = [self.operand(terms[0], into.length), self.operand(terms[1], into.length)];
        let target = self.address(into, into.length);
        // SAFETY: all three are in bounds. The memory is the library's or borrowed, and the schedule lets no other
        // step, and so no peer, use bytes that this one writes, or write those that it reads.
        compute(unsafe { Vectors::new(target, operands, into.length) });
    }

    /// The program may be using a buffer, so its bytes are only ever copied.
    #[inline(never)]
    fn compute_in_copies(&self, into: Span, terms: [Term<'_>; 2], compute: &dyn Fn(Vectors<'_>)) {
        let mut copies = [[0; PIECE]; 2];
        for offset in (0..into.length).step_by(PIECE) {
            let into = into.part(offset, PIECE);
            let [left, right] = copies.each_mut().map(|copy| &mut copy[..into.length]);
            for (term, copy) in terms.into_iter().zip([&mut *left, &mut *right]) {
                match term {
                    Term::Span(span) => self.read(span.part(offset, PIECE), copy),
                    Term::Frame(frame) => copy.copy_from_slice(&frame[offset..][..into.length]),
                }
            }
            compute(Vectors::in_place(left, right));
            self.write(into, left);
        }
    }
}

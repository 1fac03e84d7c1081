//! Solves the heat equation on a plate that is cut into strips, one for each rank. In every step a
//! rank puts its edge rows into its neighbours' windows: `portcullis run -n 4 heat`.
//!
//! Each rank then solves the whole plate alone, and checks that its strip is exactly the same.

use std::error::Error;

use portcullis::window::{Assertions, Window};
use portcullis::{Job, Rank};

const COLUMNS: usize = 64;
const ROWS_PER_RANK: usize = 16;
const STEPS: usize = 200;

type Row = [f64; COLUMNS];

/// Rows of a cold plate whose left edge is held hot, the more so further down, between two halo rows.
fn plate(first: usize, count: usize) -> Vec<Row> {
    let mut rows = vec![[0.0; COLUMNS]; count + 2];
    (0..count).for_each(|row| rows[row + 1][0] = 100.0 + (first + row) as f64);
    rows
}

fn step(rows: &mut [Row]) {
    let old = rows.to_vec();
    for (row, around) in rows[1..].iter_mut().zip(old.windows(3)) {
        for column in 1..COLUMNS - 1 {
            let neighbours =
                around[0][column] + around[2][column] + around[1][column - 1] + around[1][column + 1];
            row[column] += 0.2 * (neighbours - 4.0 * row[column]);
        }
    }
}

/// This rank's strip after the last step, and the same rows of the serial answer.
fn solve(job: &Job) -> portcullis::Result<[Vec<Row>; 2]> {
    let (Rank(rank), first) = (job.rank(), job.rank().0 as usize * ROWS_PER_RANK);
    let (above, below) = (rank.checked_sub(1).map(Rank), (rank + 1 < job.size()).then_some(Rank(rank + 1)));
    let neighbours: Vec<Rank> = above.into_iter().chain(below).collect();

    // The window holds the halo: the row above this strip, and then the row below it.
    let window = Window::allocate(&job.world(), size_of::<[Row; 2]>())?;
    let mut strip = plate(first, ROWS_PER_RANK);
    for _ in 0..STEPS {
        let exposure = window.post(&neighbours, Assertions::empty())?;
        let access = window.start(&neighbours, Assertions::empty())?;
        if let Some(above) = above {
            access.put(above, size_of::<Row>(), &strip[1])?;
        }
        if let Some(below) = below {
            access.put(below, 0, &strip[ROWS_PER_RANK])?;
        }
        access.complete()?;
        exposure.wait()?;
        [strip[0], strip[ROWS_PER_RANK + 1]] = window.memory().get(0)?;
        step(&mut strip);
    }
    window.free()?;

    let mut whole = plate(0, ROWS_PER_RANK * job.size() as usize);
    (0..STEPS).for_each(|_| step(&mut whole));
    Ok([strip[1..=ROWS_PER_RANK].to_vec(), whole[first + 1..=first + ROWS_PER_RANK].to_vec()])
}

fn main() -> Result<(), Box<dyn Error>> {
    let job = Job::join()?;
    let (rank, [strip, serial]) = (job.rank(), solve(&job)?);
    if strip != serial {
        return Err(format!("rank {rank} differs from the serial answer").into());
    }
    let heat: f64 = strip.iter().flatten().sum();
    println!("rank {rank} holds {heat:.3} of heat after {STEPS} steps, as in the serial answer");
    Ok(())
}

#[cfg(test)]
mod tests {
    use portcullis::{FabricKind, Job, Settings};

    fn matches_the_serial_answer(fabric: FabricKind) {
        let mut settings = Settings::default();
        settings.fabric = Some(fabric);
        for [strip, serial] in Job::in_threads(3, &settings, super::solve).unwrap() {
            assert!(strip == serial && strip[0][1] > 0.0);
        }
    }

    #[test]
    fn matches_the_serial_answer_on_shm() {
        matches_the_serial_answer(FabricKind::SharedMemory);
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn matches_the_serial_answer_on_verbs() {
        matches_the_serial_answer(FabricKind::Verbs);
    }
}

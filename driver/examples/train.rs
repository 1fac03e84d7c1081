//! Trains a small network, data-parallel with a sharded optimiser, and arrives at the same loss as one process.
//!
//! Each rank has all the weights and its share of the samples, but Adam's moments for only one shard of each layer.
//! A layer's gradient is averaged and scattered while the layers before it are differentiated. Its new weights are
//! gathered while the next step runs those layers forwards.
//!
//! ```sh
//! portcullis run -n 4 target/release/examples/train
//! ```

use std::error::Error;

use portcullis::portals::{Datatype, Operation};
use portcullis::{Buffer, Group, Job, Pending, Result};

/// The inputs, two hidden layers, and the output.
const WIDTHS: [usize; 4] = [2, 16, 16, 1];
const SAMPLES_PER_RANK: usize = 8;
const STEPS: i32 = 60;
const RATE: f32 = 0.02;

/// A point of the square, and the height of a wave there.
fn sample(number: usize) -> ([f32; 2], f32) {
    let [x, y] = [0.754_877_7, 0.569_840_3].map(|step| (number as f32 * step).fract() * 2.0 - 1.0);
    ([x, y], (2.0 * x).sin() * y)
}

/// A row of weights and then a bias for each output, padded to a whole number of shards.
struct Layer {
    inputs: usize,
    outputs: usize,
    weights: Vec<f32>,
    /// Adam's two moments, for this rank's shard.
    moments: Vec<[f32; 2]>,
    /// The weights of the next step, on their way.
    gathering: Option<Pending<Buffer>>,
}

impl Layer {
    fn new(inputs: usize, outputs: usize, shards: usize) -> Self {
        let shard = ((inputs + 1) * outputs).div_ceil(shards);
        let weights =
            (0..shard * shards).map(|index| (index as f32 * 12.9898).sin() / (inputs as f32).sqrt());
        Self { inputs, outputs, weights: weights.collect(), moments: vec![[0.0; 2]; shard], gathering: None }
    }

    fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.weights.chunks(self.inputs + 1).take(self.outputs)
    }

    fn forward(&self, input: &[f32]) -> Vec<f32> {
        let sum = |row: &[f32]| row.iter().zip(input.iter().chain(&[1.0])).map(|(w, x)| w * x).sum::<f32>();
        self.rows().map(|row| sum(row).tanh()).collect()
    }

    /// Adds one sample's part to `gradient`. `slopes` are the loss's by the outputs, and it returns those by the inputs.
    fn backward(&self, [input, output]: [&[f32]; 2], slopes: &[f32], gradient: &mut [f32]) -> Vec<f32> {
        let mut before = vec![0.0; self.inputs];
        for (unit, (row, gradient)) in self.rows().zip(gradient.chunks_mut(self.inputs + 1)).enumerate() {
            let slope = slopes[unit] * (1.0 - output[unit] * output[unit]);
            gradient.iter_mut().zip(input.iter().chain(&[1.0])).for_each(|(sum, x)| *sum += slope * x);
            before.iter_mut().zip(row).for_each(|(sum, weight)| *sum += slope * weight);
        }
        before
    }

    /// Takes Adam's step on this rank's shard, and starts to gather all the shards.
    fn update(&mut self, group: &Group, gradient: &[f32], step: i32) -> Result<()> {
        let shard = &mut self.weights[group.rank().0 as usize * gradient.len()..][..gradient.len()];
        for ((weight, [mean, square]), slope) in shard.iter_mut().zip(&mut self.moments).zip(gradient) {
            (*mean, *square) = (0.9 * *mean + 0.1 * slope, 0.99 * *square + 0.01 * slope * slope);
            let (mean, square) = (*mean / (1.0 - 0.9_f32.powi(step)), *square / (1.0 - 0.99_f32.powi(step)));
            *weight -= RATE * mean / (square.sqrt() + 1e-4);
        }
        let (shard, all) = (Buffer::from_slice(shard)?, Buffer::zeroed(size_of_val(&self.weights[..]))?);
        self.gathering = Some(group.start_allgather_into(shard, all)?);
        Ok(())
    }
}

/// Trains on `total` samples, which the members share equally. Gives the loss of each step.
fn train(group: &Group, total: usize) -> Result<Vec<f32>> {
    let (own, size) = (group.rank().0 as usize, group.size() as usize);
    let samples: Vec<_> = (own..total).step_by(size).map(sample).collect();
    let mut layers: Vec<_> = WIDTHS.windows(2).map(|pair| Layer::new(pair[0], pair[1], size)).collect();
    let (share, mut losses) = (1.0 / samples.len() as f32, Vec::new());
    for step in 1..=STEPS {
        // By layer, and then by sample.
        let mut values = vec![Vec::from_iter(samples.iter().map(|(point, _)| point.to_vec()))];
        for (depth, layer) in layers.iter_mut().enumerate() {
            if let Some(gathering) = layer.gathering.take() {
                gathering.wait()?.read(0, &mut layer.weights)?;
            }
            values.push(values[depth].iter().map(|input| layer.forward(input)).collect());
        }
        let errors =
            values[layers.len()].iter().zip(&samples).map(|(output, (_, height))| output[0] - height);
        losses.push(errors.clone().map(|error| error * error * share).sum());

        let (mut slopes, mut averages) =
            (Vec::from_iter(errors.map(|error| vec![2.0 * error * share])), Vec::new());
        for (depth, layer) in layers.iter().enumerate().rev() {
            let mut gradient = vec![0.0; layer.weights.len()];
            for (number, slopes) in slopes.iter_mut().enumerate() {
                *slopes = layer.backward(
                    [&values[depth][number], &values[depth + 1][number]],
                    slopes,
                    &mut gradient,
                );
            }
            let (whole, shard) =
                (Buffer::from_slice(&gradient)?, Buffer::zeroed(size_of::<f32>() * layer.moments.len())?);
            averages.push(group.start_reduce_scatter(Operation::Average, Datatype::F32, whole, shard)?);
        }
        for (layer, average) in layers.iter_mut().zip(averages.into_iter().rev()) {
            layer.update(group, &average.wait()?.to_vec(), step)?;
        }
    }
    layers.into_iter().filter_map(|layer| layer.gathering).try_for_each(|last| last.wait().map(drop))?;
    group.allreduce(Operation::Average, &mut losses).map(|()| losses)
}

fn main() -> Result<(), Box<dyn Error>> {
    let job = Job::join()?;
    let total = SAMPLES_PER_RANK * job.size() as usize;
    let together = train(&job.world(), total)?;
    if job.rank().0 == 0 {
        let alone = train(&job.group(&[job.rank()])?, total)?;
        let [first, last, serial] = [together[0], together[together.len() - 1], alone[alone.len() - 1]];
        // The sums are in another order, so they round differently.
        if (last - serial).abs() > 1e-3 * serial || last > first / 4.0 {
            return Err(
                format!("the loss went from {first} to {last}, and to {serial} in one process").into()
            );
        }
        println!(
            "{} ranks took the loss from {first:.5} to {last:.5}, and one process to {serial:.5}",
            job.size()
        );
    }
    Ok(job.barrier()?)
}

//! Runs the probes on a device: beside the CPU executor, and with and without each fast path.

use candle_core::Device;
use rushlight_cpu::{CpuExecutor, Residence};
use rushlight_kernels::{Cpu, Heads, Isa, Pool};
use rushlight_plan::{BatchLimits, Error, Executor, KvPool, Result, Segment, Token, catch_panic};

use crate::executor::CandleExecutor;
use crate::fast_paths::FastPath;
use crate::operations::Operations;
use crate::probes::{self, Probe, VOCABULARY};

/// The tokens of two sequences in each batch: prompts, a batch of streams, and a lone token. A
/// device may have another kernel for each.
const BATCHES: [[usize; 2]; 4] = [[35, 9], [1, 1], [3, 0], [0, 1]];
const PAGES: usize = 2;
const LIMITS: BatchLimits = BatchLimits { tokens: 64, outputs: 64 };

/// The outcome of one comparison.
#[derive(Clone, Debug)]
pub struct Check {
    /// Of the operation or the fast path.
    pub name: String,
    /// The root mean square of the difference, as a share of the result's. NaN if it didn't run.
    pub error: f32,
    /// Why it failed, if it did.
    pub problem: Option<String>,
}

/// Each portable operation against the CPU executor's.
pub(crate) fn against_cpu(device: &Device) -> Vec<Check> {
    let heads = Heads { queries: 6, kv: 2, dim: 24, ..Heads::default() };
    let check = |probe: &Probe| {
        compare(&probe.name, probe, || {
            Ok([on_cpu(probe)?, on_device(probe, device, Operations::PORTABLE)?])
        })
    };
    probes::all(heads).iter().map(check).collect()
}

/// The operations with each of the fast paths that agrees with its portable twin.
pub(crate) fn choose(
    device: &Device,
    heads: Heads,
    offered: impl IntoIterator<Item = FastPath>,
) -> (Operations, Vec<Check>) {
    let (probes, mut chosen) = (probes::all(heads), Operations::PORTABLE);
    let try_out = |path: FastPath| {
        let mut fast = Operations::PORTABLE;
        (path.install)(&mut fast);
        let check = |probe| {
            let run = |operations| on_device(probe, device, operations);
            compare(path.name, probe, || Ok([run(Operations::PORTABLE)?, run(fast)?]))
        };
        let checks = probes.iter().filter(|probe| probe.name.starts_with(path.probes)).map(check);
        let worst = checks.max_by_key(|check| (check.problem.is_some(), check.error.to_bits()));
        let worst = worst.expect("every fast path has a probe");
        if worst.problem.is_none() {
            (path.install)(&mut chosen);
        }
        worst
    };
    let checks = offered.into_iter().map(try_out).collect();
    (chosen, checks)
}

/// The rows of each batch.
type Results = Vec<Vec<f32>>;

fn compare(name: &str, probe: &Probe, run: impl FnOnce() -> Result<[Results; 2]>) -> Check {
    let (error, problem) = match catch_panic(run) {
        Err(error) => (f32::NAN, Some(format!("it can't run: {error}"))),
        Ok([expected, found]) => {
            let errors = expected.iter().zip(&found).map(|(expected, found)| {
                let missed: f32 = expected.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
                (missed / expected.iter().map(|x| x * x).sum::<f32>()).sqrt().abs()
            });
            // A NaN sorts last.
            let error = errors.max_by(f32::total_cmp).expect("there are batches");
            let agrees = error <= probe.bound;
            (
                error,
                (!agrees).then(|| {
                    format!("it is off by {error:.1e}, where {:.0e} is allowed", probe.bound)
                }),
            )
        }
    };
    Check { name: name.to_owned(), error, problem }
}

fn lone_thread() -> Result<Pool> {
    Pool::new(1).map_err(|error| Error::Failed(error.to_string()))
}

fn on_cpu(probe: &Probe) -> Result<Results> {
    let (plan, cpu) = (probe.plan(), Cpu { isa: Isa::best(), pool: lone_thread()? });
    let pool = KvPool::new(plan.cache.clone(), usize::MAX);
    run(
        &mut CpuExecutor::new(plan, cpu, LIMITS, &Residence::default(), &mut |_, _, _| Ok(()))?,
        pool,
    )
}

fn on_device(probe: &Probe, device: &Device, operations: Operations) -> Result<Results> {
    let plan = probe.plan();
    let (pool, threads) = (KvPool::new(plan.cache.clone(), usize::MAX), &mut lone_thread()?);
    let frames = vec![2 * PAGES; plan.cache.groups.len()];
    let mut loaded =
        CandleExecutor::load(plan, device, operations, &frames, threads, &mut |_, _, _| Ok(()))?;
    run(&mut *loaded.executor, pool.on(loaded.frames))
}

fn run(executor: &mut dyn Executor, mut pool: KvPool) -> Result<Results> {
    let mut tables = [Vec::new(), Vec::new()];
    for group in 0..pool.layout().groups.len() {
        let count = if pool.layout().groups[group].is_recurrent() { 1 } else { PAGES };
        for table in &mut tables {
            let pages = (0..count).map(|_| pool.allocate(group).map(Some));
            let mut pages = pages.collect::<Result<Vec<_>>>()?;
            // So that no frame is where its position would put it.
            pages.reverse();
            table.push(pages);
        }
    }
    let tokens: Vec<_> = (0..2 * LIMITS.tokens).map(|at| (at * 7 % VOCABULARY) as Token).collect();
    let mut positions = [0; 2];
    let mut pass = |counts: [usize; 2]| {
        let mut batch = Vec::new();
        for (index, pages) in tables.iter_mut().enumerate().filter(|it| counts[it.0] > 0) {
            let (position, outputs) = (positions[index], counts[index]);
            let tokens = &tokens[50 * index + position..][..outputs];
            batch.push(Segment::new(tokens, position, pages, outputs));
            positions[index] += outputs;
        }
        Ok(executor.forward(&mut batch)?.to_vec())
    };
    BATCHES.into_iter().map(&mut pass).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{attention, matrix, rows};

    const HEADS: Heads =
        Heads { queries: 4, kv: 2, dim: 32, latent: None, storage: rushlight_kernels::KvType::F16 };

    fn problem(probes: &'static str, install: fn(&mut Operations)) -> Option<String> {
        let (_, mut checks) =
            choose(&Device::Cpu, HEADS, [FastPath { name: "it", install, probes }]);
        checks.remove(0).problem
    }

    #[test]
    fn what_surrounds_the_fast_paths_of_gpus_is_right() {
        assert_eq!(problem("attention", |it| it.attend = attention::simulated), None);
        assert_eq!(problem("product of float F", |it| it.multiply = matrix::multiply_narrow), None);
    }

    #[test]
    fn a_fast_path_that_is_wrong_fails_or_panics_is_switched_off() {
        let wrong: [(_, fn(&mut Operations), _); 5] = [
            ("norm", |it| it.norm = |x, weight, _| rows::norm(x, weight, 0.0), "off by"),
            ("norm", |it| it.norm = |x, _, _| Ok((x * f64::NAN)?), "off by NaN"),
            ("rope", |it| it.rotate = |_, _, _| panic!("no kernel"), "no kernel"),
            ("attention", |it| it.attend = attention::fused, "SDPA has no cpu impl"),
            ("experts", |it| it.groups_experts = true, "only implemented for the cuda backend"),
        ];
        for (probes, install, cause) in wrong {
            assert!(problem(probes, install).unwrap().contains(cause), "{cause}");
        }
        let paths = wrong.map(|(probes, install, _)| FastPath { name: "it", install, probes });
        let (chosen, _) = choose(&Device::Cpu, HEADS, paths);
        for probe in probes::all(HEADS).iter().filter(|probe| !probe.name.starts_with("product")) {
            let run = || Ok([on_cpu(probe)?, on_device(probe, &Device::Cpu, chosen)?]);
            assert_eq!(compare("", probe, run).problem, None, "{}", probe.name);
        }
    }
}

//! Attention with scattered frames: the gathered form against the CPU executor, and paged
//! attention against both.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::Device;
use rushlight_cpu::{CpuExecutor, Residence};
use rushlight_kernels::{Cpu, Heads, Isa, Layer, PAGE_TOKENS, Pool};
use rushlight_plan::{BatchLimits, Executor, KvPool, Op, Plan, Result, Segment, Slot};
use rushlight_probes::{Check, Probe, Rows};

use crate::executor::CandleExecutor;
use crate::operations::{AttendPaged, Operations};

/// The tokens of three sequences in each batch.
type Batches = &'static [[usize; 3]];

/// Prompts between streams, drafts that cross the end of a page, and a stream at position 0.
const MIXED: Batches = &[[94, 0, 31], [1, 40, 1], [3, 1, 17], [1, 1, 1]];
const FIRST_TOKEN: Batches = &[[1, 2, 0], [1, 0, 1]];
/// More pages than a threadgroup has SIMD groups.
const DEEP: Batches = &[[550, 0, 0], [550, 20, 0], [1, 1, 1]];
/// The CPU executor rounds the operands of attention to 16-bit integers.
const NEAR_CPU: f32 = 3e-3;
/// Single precision, with sums in another order.
const NEAR_GATHERED: f32 = 1e-5;

struct Case {
    name: &'static str,
    heads: Heads,
    window: Option<usize>,
    batches: Batches,
    /// Changes the plan, which is an embedding and then attention.
    edit: fn(&mut Plan),
}

fn cases() -> Vec<Case> {
    let heads = |queries, kv, dim, latent| Heads { queries, kv, dim, latent, ..Heads::default() };
    let case = |name, heads| Case { name, heads, window: None, batches: MIXED, edit: |_| () };
    let (grouped, small) = (heads(4, 2, 24, None), heads(2, 1, 8, None));
    vec![
        case("grouped queries", grouped),
        case("wide heads", heads(1, 1, 256, None)),
        case("heads that the kernel lacks", heads(2, 2, 6, None)),
        case("a latent", heads(2, 1, 48, Some(32))),
        case("the widest latent", heads(1, 1, 576, Some(512))),
        Case { window: Some(37), ..case("a window", small) },
        Case { window: Some(5), ..case("a window within a page", small) },
        Case { batches: FIRST_TOKEN, ..case("first tokens", grouped) },
        Case { batches: DEEP, ..case("many pages", small) },
        Case { batches: DEEP, window: Some(100), ..case("a window far from the start", small) },
        Case { edit: share_kv, ..case("shared KV", small) },
        Case { edit: add_sinks, ..case("attention sinks", grouped) },
        Case { edit: enlarge, ..case("activations beyond F16", small) },
    ]
}

/// Adds a layer that attends to the first one's cache, with only the rows that want logits.
fn share_kv(plan: &mut Plan) {
    let Op::Attention { queries, cache, scale, .. } = plan.ops[1] else { unreachable!() };
    let out = Slot(plan.slots.len());
    plan.slots.push(plan.slots[plan.logits.0]);
    plan.ops.push(Op::KeepOutputs { slots: vec![queries] });
    plan.ops.push(Op::Attention {
        queries,
        kv: None,
        cache,
        scale: 2.0 * scale,
        sinks: Vec::new(),
        out,
    });
    plan.cache.shared_layers.push(1);
    plan.logits = out;
}

fn add_sinks(plan: &mut Plan) {
    let Op::Attention { sinks, .. } = &mut plan.ops[1] else { unreachable!() };
    *sinks = vec![5.0, -3.0, 2.0, 7.0];
}

fn enlarge(plan: &mut Plan) {
    let Op::Embed { scale, .. } = &mut plan.ops[0] else { unreachable!() };
    *scale = 1e5;
}

impl Case {
    fn plan(&self) -> Plan {
        let mut plan = Probe::attention(self.name, self.heads, self.window).plan();
        (self.edit)(&mut plan);
        plan
    }

    /// The pages of each sequence.
    fn pages(&self) -> [usize; 3] {
        let tokens = |index: usize| self.batches.iter().map(|counts| counts[index]).sum::<usize>();
        [0, 1, 2].map(|index| tokens(index).div_ceil(PAGE_TOKENS))
    }

    fn on_cpu(&self) -> Result<Rows> {
        let (plan, limits) = (self.plan(), BatchLimits { tokens: 600, outputs: 600 });
        let pool = KvPool::new(plan.cache.clone(), usize::MAX);
        let cpu = Cpu { isa: Isa::best(), pool: Pool::new(1).unwrap() };
        let executor =
            CpuExecutor::new(plan, cpu, limits, &Residence::default(), &mut |_, _, _| Ok(()));
        self.run(&mut executor?, pool)
    }

    fn on_candle(&self, attend_paged: Option<AttendPaged>) -> Result<Rows> {
        let (plan, operations) = (self.plan(), Operations { attend_paged, ..Operations::PORTABLE });
        let pool = KvPool::new(plan.cache.clone(), usize::MAX);
        let (frames, threads) = ([self.pages().iter().sum()], &mut Pool::new(1).unwrap());
        let progress = &mut |_: &str, _, _| Ok(());
        let mut loaded =
            CandleExecutor::load(plan, &Device::Cpu, operations, &frames, threads, progress)?;
        self.run(&mut *loaded.executor, pool.on(loaded.frames))
    }

    fn run(&self, executor: &mut dyn Executor, mut pool: KvPool) -> Result<Rows> {
        let mut rng = fastrand::Rng::with_seed(0);
        let pages = (0..self.pages().iter().sum()).map(|_| pool.allocate(0).map(Some));
        let mut pages = pages.collect::<Result<Vec<_>>>()?;
        rng.shuffle(&mut pages);
        let mut tables = self.pages().map(|count| [pages.split_off(pages.len() - count)]);

        let (layer, mut positions) = (Layer { scale: 1.0, window: self.window }, [0; 3]);
        let pass = |counts: &[usize; 3]| {
            let tokens = counts.map(|count| Vec::from_iter((0..count).map(|_| rng.u32(..64))));
            let mut batch = Vec::new();
            for (index, table) in tables.iter_mut().enumerate().filter(|it| counts[it.0] > 0) {
                let (position, count) = (positions[index], counts[index]);
                // The engine frees the pages that have left the window.
                table[0][..layer.first_seen(position) / PAGE_TOKENS].fill(None);
                // The second sequence wants no logits of its prompt.
                let outputs = if index == 1 && count > 1 { 0 } else { count };
                batch.push(Segment::new(&tokens[index], position, table, outputs));
                positions[index] += count;
            }
            Ok(executor.forward(&mut batch)?.to_vec())
        };
        self.batches.iter().map(pass).collect()
    }

    /// Compares each form of paged attention with the gathered form and the CPU executor.
    fn assert_agrees(&self, forms: &[AttendPaged]) {
        let assert_near = |expected: &Rows, found: &Rows, bound| {
            let check = Check::compare(self.name, bound, || Ok([expected.clone(), found.clone()]));
            assert_eq!(check.problem, None, "{}", self.name);
        };
        let (cpu, gathered) = (self.on_cpu().unwrap(), self.on_candle(None).unwrap());
        assert_near(&cpu, &gathered, NEAR_CPU);
        for &form in forms {
            let paged = self.on_candle(Some(form)).unwrap();
            assert_near(&cpu, &paged, NEAR_CPU);
            assert_near(&gathered, &paged, NEAR_GATHERED);
        }
    }
}

#[test]
fn every_form_of_attention_agrees() {
    let forms: &[AttendPaged] = &[
        super::attend,
        #[cfg(target_os = "linux")]
        super::emulator::attend::<1024>,
        #[cfg(target_os = "linux")]
        super::emulator::attend::<64>,
    ];
    cases().iter().for_each(|case| case.assert_agrees(forms));
}

#[test]
fn streams_that_decode_together_take_one_launch() {
    static LAUNCHES: AtomicUsize = AtomicUsize::new(0);
    let case = Case { batches: &[[200, 40, 90], [1, 4, 1]], ..cases().remove(0) };
    case.assert_agrees(&[|op, operands| {
        LAUNCHES.fetch_add(1, Ordering::Relaxed);
        assert_eq!(operands[0].dim(0)?, 6);
        super::attend(op, operands)
    }]);
    assert_eq!(LAUNCHES.load(Ordering::Relaxed), 1);
}

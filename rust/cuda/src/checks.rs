//! Runs probes on the GPU beside the CPU executor, and demands equal results.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;

use rushlight_kernels::{Format, Heads, KvType};
use rushlight_plan::{Error, Op, Plan, Result, lock};
use rushlight_probes::{Check, Probe, Setup};

use crate::compiler::{Compiler, in_parallel};
use crate::executor::CudaExecutor;
use crate::kernels::Modules;
use crate::model::Purpose;
use crate::nvrtc::Nvrtc;
use crate::programs::Program;

/// The probes that have passed in this process, each with its card's ordinal.
static PASSED: Mutex<BTreeSet<(usize, String)>> = Mutex::new(BTreeSet::new());

/// The probes of a program's kernels, but for those that route to experts.
fn probes_of(program: Program) -> Vec<Probe> {
    let name = program.to_string();
    match program {
        Program::Common => {
            Probe::row_operations().into_iter().chain([Probe::top_logits()]).collect()
        }
        Program::Matmul(format) => vec![Probe::matmul(format)],
        Program::Attention { dim, latent, is_quantized } => {
            let storage = if is_quantized { KvType::Q8_0 } else { KvType::F16 };
            let kv = if latent.is_some() { 1 } else { 2 };
            let heads = Heads { queries: 6, kv, dim, latent, storage };
            let windowed =
                Probe::attention_with_sinks(&format!("{name}, windowed"), heads, Some(37));
            vec![Probe::attention(&name, heads, None), windowed]
        }
        Program::DeltaRule { key_dim } => vec![Probe::delta_rule(&name, key_dim)],
        Program::Convolution => vec![Probe::convolution()],
    }
}

/// Every format, and every head size of the supported families, and some that are odd.
fn all_probes() -> Vec<Probe> {
    let attention = |(dim, latent, is_quantized)| Program::Attention { dim, latent, is_quantized };
    let grouped = [24, 64, 96, 128, 256, 512].map(|dim| (dim, None, false));
    let others =
        [(128, None, true), (576, Some(512), false), (576, Some(512), true), (44, Some(36), false)];
    let programs = [Program::Common, Program::DeltaRule { key_dim: 128 }, Program::Convolution]
        .into_iter()
        .chain(Format::ALL.iter().copied().map(Program::Matmul))
        .chain(grouped.into_iter().chain(others).map(attention));
    let grouped_matmuls = [
        Probe::per_head(),
        Probe::experts("experts", Format::Q6_K, false),
        Probe::experts("experts in groups", Format::Q4_K, true),
        Probe::experts("experts in BF16", Format::BF16, false),
    ];
    programs.flat_map(probes_of).chain(grouped_matmuls).collect()
}

fn programs_of(probes: &[Probe]) -> BTreeSet<Program> {
    probes.iter().flat_map(|probe| Program::of_plan(&probe.plan())).collect()
}

/// The names of all the checks of a GPU.
pub fn check_names() -> Vec<String> {
    all_probes().into_iter().map(|probe| probe.name).collect()
}

/// Runs the check of this name, or all of them.
pub(crate) fn run_named(modules: &Modules, name: Option<&str>) -> Vec<Check> {
    let probes =
        all_probes().into_iter().filter(|probe| name.is_none_or(|name| name == probe.name));
    probes.map(|probe| run(modules, &probe)).collect()
}

/// Compiles all that the checks need, on so many `threads`.
pub(crate) fn prepare_all(modules: &Modules, threads: usize) -> Result<()> {
    modules.kernels(&programs_of(&all_probes()), threads).map(drop)
}

fn run(modules: &Modules, probe: &Probe) -> Check {
    let load = |Setup { plan, memory, cpu, progress }: Setup<'_, '_>| {
        CudaExecutor::load(modules, plan, (memory, Purpose::Check), cpu, progress)
    };
    Check::compare(&probe.name, 0.0, || Ok([probe.on_cpu()?, probe.on_device(load)?]))
}

/// Compiles the kernels that a plan uses, and checks those that haven't passed yet. Returns any
/// warning about their compilation.
pub(crate) fn before_load(
    modules: &Modules,
    plan: &Plan,
    threads: usize,
) -> Result<Option<String>> {
    let mut programs = Program::of_plan(plan);
    let mut probes: Vec<_> = programs.iter().copied().flat_map(probes_of).collect();
    probes.extend(plan.ops.iter().find_map(|op| {
        let Op::Experts { routing, weights, .. } = op else { return None };
        let (format, in_groups) =
            (plan.weights[weights.start].shape.format, routing.groups.is_some());
        let name = format!("experts in {format}{}", if in_groups { ", in groups" } else { "" });
        Some(Probe::experts(&name, format, in_groups))
    }));
    let key = |probe: &Probe| (modules.context.ordinal, probe.name.clone());
    probes.retain(|probe| !lock(&PASSED).contains(&key(probe)));

    programs.extend(programs_of(&probes));
    let warning = modules.kernels(&programs, threads)?.warning;
    for probe in &probes {
        if let Check { name, problem: Some(problem), .. } = run(modules, probe) {
            return Err(Error::Device(format!(
                "{} failed the check of {name}: {problem}. Please report the output of \
                 `rushlight doctor --device cuda`, and use device=\"cpu\" meanwhile",
                modules.context.card
            )));
        }
        lock(&PASSED).insert(key(probe));
    }
    Ok(warning)
}

/// What NVRTC and ptxas say about one program.
pub struct CompilerReport {
    /// What the program is for.
    pub program: String,
    /// Any warnings, and each kernel's registers, shared memory and spills.
    pub log: String,
}

/// Compiles every kernel for a compute `capability`, such as 75, with the first NVRTC among `paths`
/// that can. It needs no GPU and no driver.
pub fn compile_all(
    paths: &[PathBuf],
    capability: u32,
    threads: usize,
) -> Result<Vec<CompilerReport>> {
    let compiler = Compiler::new(Nvrtc::open(paths, capability, u32::MAX)?);
    let programs = Vec::from_iter(programs_of(&all_probes()));
    let logs = in_parallel(&programs, threads, |program| Ok(compiler.compile(program)?.log))?;
    let report =
        |(program, log): (Program, _)| CompilerReport { program: program.to_string(), log };
    Ok(logs.into_iter().map(report).collect())
}

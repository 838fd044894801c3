//! What back ends offer beyond the paths that an RWKV-7 stage takes. The system tests hold those against the reference.

use std::sync::Arc;

use skein_model::engine::{
    Backend, Batch, Capacity, Input, MatrixUse, Norm, NormKind, NormOutput, OutputKind, Per, Precision, Route, Row,
    Step,
};
use skein_model::reference::relative_error;
use skein_model::{Checkpoint, Tensor, Version};

use super::*;

const WIDTH: usize = 192;

fn plan() -> Plan {
    Plan::new(*Checkpoint::open("tiny").unwrap().shape(), 0..1, Capacity { slots: 1, tokens: 8, logit_rows: 1 })
        .unwrap()
}

fn check_operations<B: Backend>(mut backend: B) {
    let plan = plan();
    let full =
        plan.layout().buffers.iter().filter(|buffer| (buffer.precision, buffer.per) == (Precision::Full, Per::Token));
    let [x, embedded, normal, ..] = full.copied().collect::<Vec<_>>()[..] else {
        panic!("a stage has three f32 buffers")
    };
    let model: &dyn Weights = &Checkpoint::open("tiny").unwrap();
    let table = backend.load_matrix(&model.matrix("emb.weight").unwrap(), MatrixUse::Lookup, None).unwrap();
    let (weight, bias) =
        (backend.load_vector(vec![2.; WIDTH]).unwrap(), backend.load_vector(vec![0.5; WIDTH]).unwrap());

    let values: Vec<f32> = (0..2 * WIDTH).map(|index| (index % 7) as f32).collect();
    let input = Tensor::from_f32("x", &[2, WIDTH], values.clone()).unwrap();
    let step = Step {
        rows: vec![Row { slot: 0, len: 2, output: OutputKind::Nothing }],
        tokens: vec![259, 260],
        ..Step::default()
    };
    let batch = Batch {
        adapters: &[],
        step: &step,
        logit_rows: &[],
        inputs: &[Input { buffer: x, first_row: 0, rows: input }],
        outputs: &[(embedded, 0..2), (normal, 0..2)],
        route: Route::PLAIN,
    };
    let pass = |backend: &mut B| {
        backend.embed(&table, embedded)?;
        let output = NormOutput::Plain(normal);
        backend.norm(&Norm {
            kind: NormKind::Rms,
            epsilon: 1e-5,
            x,
            delta: None,
            sum: None,
            weight: &weight,
            bias: &bias,
            output,
        })
    };
    backend.start(&batch, &pass).unwrap();
    let outputs = std::iter::repeat_with(|| backend.poll().unwrap()).flatten().next().unwrap().outputs;
    let outputs: Vec<_> = outputs.iter().map(Tensor::to_f32).collect();

    let (last_row, beyond) = outputs[0].split_at(WIDTH);
    assert_eq!(last_row, model.read("emb.weight", 259..260).unwrap().to_f32());
    assert!(beyond.iter().all(|value| value.is_nan()));
    for (row, actual) in values.chunks(WIDTH).zip(outputs[1].chunks(WIDTH)) {
        let root_mean_square = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + 1e-5).sqrt();
        let expected: Vec<f32> = row.iter().map(|x| 2. * x / root_mean_square + 0.5).collect();
        assert!(relative_error(actual, &expected) < 1e-6);
    }
}

#[test]
fn cpu_has_an_rms_norm_and_a_checked_lookup() {
    check_operations(Cpu::new(&plan(), DType::F32));
}

#[test]
fn cuda_says_in_words_what_it_cannot_run() {
    let refusal = |shape| Card::footprint(shape, None, None).unwrap_err().to_string();
    let random = |spec: &str| *Checkpoint::open(&format!("random:{spec}")).unwrap().shape();
    assert_eq!(
        refusal(Shape { head_size: 32, ..random("1.5b") }),
        "the CUDA kernels need a head size of 64, and this RWKV-7 has 32; use --backend cpu"
    );
    assert!(refusal(Shape { width: 8192, ..random("1.5b") }).contains("up to 4096, and this RWKV-7 has 8192"));
    assert_eq!(
        refusal(Shape { head_size: 32, ..random("qrwkv-32b") }),
        "the CUDA kernels need a head size of 64 or 128, and this RWKV6Qwen2 has 32; use --backend cpu"
    );
    let wide = Shape { width: 8256, ..random("1.5b,version=arwkv") };
    assert!(refusal(wide).contains("up to 8192, and this ARWKV has 8256"));
}

#[test]
fn cuda_takes_the_largest_size_of_every_family() {
    let versions = Version::ALL.map(|version| format!("13.3b,version={version}"));
    for spec in versions.iter().map(String::as_str).chain(["qrwkv-32b", "qrwkv-72b"]) {
        let shape = *Checkpoint::open(&format!("random:{spec}")).unwrap().shape();
        assert_eq!(Card::footprint(shape, Some(Quant::Fp8), None).err(), None, "{spec}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_has_an_rms_norm_and_a_checked_lookup() {
    check_operations(Cuda::new(Arc::new(Gpu::open(0, CudaKernels::Auto).unwrap()), &plan(), DType::F16).unwrap());
}

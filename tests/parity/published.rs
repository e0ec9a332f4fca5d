//! Published files, which come from the hub.

use specflow::backend::Device;
use specflow::engine::{Engine, GenerateRequest, Limits, Model};
use specflow::weights::Folder;

/// The texts are those of transformers in f32.
#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_writes_what_transformers_writes() {
    let model = Model::open(Folder::locate("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap()).unwrap();
    let mut engine = Engine::load(&Device::cpu(), &model, Limits::default()).unwrap();
    let haiku = "In the depths of the neural network's depths,\nA GPU's power, a beacon of light,\n\
        A testament to the unrelenting drive,\nOf the relentless pursuit of computation.";
    for (prompt, expected) in
        [("What is the capital of France?", "The capital of France is Paris."), ("Write a haiku about GPUs.", haiku)]
    {
        let turn = GenerateRequest::new(Vec::new(), prompt, engine.sampling(), 40);
        assert_eq!(engine.generate(turn, |_| {}).unwrap().text, expected);
    }
}

"""The calls that libraries make. Each test also runs on ONNX Runtime itself."""

import queue

import numpy as np
import onnx
import pytest

X, Y = np.float32([[[-1, 2]]]), [[[0, 2]]]
CPU = "CPUExecutionProvider"


def listed(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def test_a_session_describes_its_model(ort, relu):
    session = ort.InferenceSession(relu)
    session.get_inputs()[0].shape[0] = 1
    assert listed(session.get_inputs()) == [("x", "tensor(float)", ["batch", None, 2])]
    assert listed(session.get_outputs()) == [
        ("y", "tensor(float)", ["batch", None, 2]),
        ("shape", "tensor(int64)", [3]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("a test", "main", 2**63 - 1)
    assert meta.description == "no negative numbers"
    assert meta.custom_metadata_map == {"character": "a\nß"}
    assert (session._model_path, session._model_bytes) == (str(relu), None)
    assert ort.InferenceSession(relu.read_bytes())._model_path is None


def test_outputs_come_in_the_order_asked_for(ort, relu):
    session = ort.InferenceSession(relu)
    for names, wanted in [(None, [Y, [1, 1, 2]]), ([], [Y, [1, 1, 2]]), (["shape"], [[1, 1, 2]])]:
        assert [x.tolist() for x in session.run(names, {"x": X})] == wanted
    [shape, y] = session.run(input_feed={"x": X}, output_names=["shape", "y"])
    assert (shape.dtype, y.dtype) == (np.int64, np.float32)


def test_a_list_takes_the_declared_type(ort, relu):
    session = ort.InferenceSession(relu)
    for x in [[[-1, 2]]], [X[0]]:
        [y] = session.run(["y"], {"x": x})
        assert (y.dtype, y.tolist()) == (np.float32, Y)
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})


def test_the_usual_options_are_kept(ort, relu):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.add_session_config_entry(key := "session.intra_op.allow_spinning", "0")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    ort.disable_telemetry_events()
    session = ort.InferenceSession(str(relu), sess_options=options, providers=[CPU])
    assert session.run(["y"], {"x": X}, ort.RunOptions())[0].tolist() == Y
    assert session.get_session_options().intra_op_num_threads == 1
    assert session.get_session_options().get_session_config_entry(key) == "0"
    (stop := ort.RunOptions()).terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"x": X}, stop)


def test_providers_that_are_all_unavailable_give_the_cpu(ort, relu):
    assert CPU in ort.get_available_providers()
    assert ort.get_device() in ("CPU", "GPU")
    with pytest.warns(UserWarning, match="MIGraphXExecutionProvider"):
        session = ort.InferenceSession(relu, providers=["MIGraphXExecutionProvider"])
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    session.set_providers([(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    assert session.run(["y"], {"x": X})[0].tolist() == Y


def test_a_run_in_the_background_calls_back(ort, relu):
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    session, answers = ort.InferenceSession(relu, options), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "first")
    [y], tag, error = answers.get(timeout=60)
    assert (y.tolist(), tag, error) == (Y, "first", "")
    session.run_async(["y"], {"x": X[0]}, lambda *answer: answers.put(answer), "second")
    outputs, tag, error = answers.get(timeout=60)
    assert (outputs, tag, "rank" in error) == ([], "second", True)


def test_a_value_shares_its_array(ort, relu):
    value = ort.OrtValue.ortvalue_from_numpy(x := np.zeros((1, 1, 2), np.float32))
    value.update_inplace(X)
    assert (x.tolist(), value.data_ptr(), value.device_name()) == (X.tolist(), x.ctypes.data, "cpu")
    session = ort.InferenceSession(relu)
    assert session.run(["y"], {"x": value})[0].tolist() == Y
    y, shape = session.run_with_ort_values(None, {"x": value})
    assert isinstance(y, ort.OrtValue)
    assert (y.numpy().tolist(), y.shape(), y.data_type()) == (Y, [1, 1, 2], "tensor(float)")
    assert (shape.element_type(), shape.tensor_size_in_bytes()) == (onnx.TensorProto.INT64, 24)
    assert np.from_dlpack(ort.OrtValue.from_dlpack(y)).tolist() == Y


def test_a_binding_reads_and_writes_the_callers_memory(ort, relu):
    session, x, y = ort.InferenceSession(relu), X.copy(), np.full((1, 1, 2), 9, np.float32)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("shape")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    shape, same = binding.get_outputs()
    assert isinstance(shape, ort.OrtValue)
    assert (y.tolist(), shape.numpy().tolist(), same.data_ptr()) == (Y, [1, 1, 2], y.ctypes.data)
    copies = binding.copy_outputs_to_cpu()
    x *= -1
    session.run_with_iobinding(binding)
    assert (y.tolist(), copies[1].tolist()) == ([[[1, 0]]], Y)

    binding.bind_cpu_input("x", np.ones((2, 1, 2), np.float32))
    with pytest.raises(RuntimeError, match=r"2, ?1, ?2"):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="session that"):
        ort.InferenceSession(relu).run_with_iobinding(binding)


def test_a_binding_takes_values(ort, relu):
    binding = (session := ort.InferenceSession(relu)).io_binding()
    assert isinstance(binding, ort.IOBinding)
    binding.bind_output("shape")
    binding.clear_binding_outputs()
    y = ort.OrtValue.ortvalue_from_shape_and_type([1, 1, 2], np.float32)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X.copy()))
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert [y.numpy().tolist()] == [x.tolist() for x in binding.copy_outputs_to_cpu()] == [Y]


def test_a_sequence_is_a_list(ort, parse):
    model = parse("""main (float[2] x) => (seq(float[2]) pair, float[2] y) {
        y = Relu(x)
        pair = SequenceConstruct(x, y)
    }""")
    session = ort.InferenceSession(model)
    assert listed(session.get_outputs())[0] == ("pair", "seq(tensor(float))", [])
    pair, y = session.run(None, {"x": X[0, 0]})
    assert ([x.tolist() for x in pair], y.tolist()) == ([[-1, 2], [0, 2]], [0, 2])


def test_an_output_may_be_listed_twice_or_be_an_input(ort, parse):
    model = parse("main (float[2] x) => (float[2] y, float[2] y, float[2] x) { y = Relu(x) }")
    results = ort.InferenceSession(model).run(None, {"x": X[0, 0]})
    assert [x.tolist() for x in results] == [[0, 2], [0, 2], [-1, 2]]


def test_an_initializer_that_is_an_input_may_be_fed(ort, parse):
    model = parse("""main (float[2] x, float[n] w) => (float[2] y) <float[2] w = {10, 20}> {
        y = Add(x, w)
    }""")
    session, x = ort.InferenceSession(model), X[0, 0]
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert [each.name for each in session.get_overridable_initializers()] == ["w"]
    assert session.run(None, {"x": x, "w": np.float32([1, 1])})[0].tolist() == [0, 3]
    assert session.run(None, {"x": x})[0].tolist() == [9, 22]


def test_sizes_of_one_name_may_differ(ort, parse):
    model = parse("main (float[n] a, float[n] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    session = ort.InferenceSession(model)
    for a, b in ([1], [2]), ([1], [2, 3]), ([1, 2, 3], [4]):
        assert session.run(None, {"a": a, "b": b})[0].tolist() == a + b


def test_an_extent_of_1_or_0_may_change_what_an_operator_means(ort, parse):
    session = ort.InferenceSession(parse("main (float[n, 2] x) => (float[] y) { y = Squeeze(x) }"))
    results = [session.run(None, {"x": np.ones((n, 2), np.float32)})[0] for n in (3, 1)]
    assert [y.shape for y in results] == [(3, 2), (2,)]
    model = parse("""main (float[2, 2] x, float[n] like) => (float[?, ?] y) <int64[1] two = {2}> {
        n = Shape(like)
        shape = Concat<axis = 0>(n, two)
        y = Reshape(x, shape)
    }""")
    [y] = ort.InferenceSession(model).run(None, {"x": [[1, 2], [3, 4]], "like": []})
    assert y.tolist() == [[1, 2], [3, 4]]


def test_an_input_may_have_any_rank(ort, parse):
    session = ort.InferenceSession(parse("main (float[] x) => (float[] y) { y = Relu(x) }"))
    assert listed(session.get_inputs()) == [("x", "tensor(float)", [])]
    assert [session.run(None, {"x": x})[0].tolist() for x in (X, X[0])] == [Y, Y[0]]

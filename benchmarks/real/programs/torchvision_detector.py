"""torchvision's SSDlite finds objects in one photo at a time."""

import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.ops import batched_nms, clip_boxes_to_image
from torchvision.transforms.functional import to_tensor

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized


def all_classes_at_once(outputs, anchors, shapes):
    boxes = clip_boxes_to_image(
        model.box_coder.decode_single(outputs["bbox_regression"][0], anchors[0]), shapes[0]
    )
    scores, rows = outputs["cls_logits"][0].softmax(-1)[:, 1:].T.topk(model.topk_candidates)
    is_likely = scores > model.score_thresh
    boxes, scores, labels = boxes[rows[is_likely]], scores[is_likely], is_likely.nonzero()[:, 0] + 1
    kept = batched_nms(boxes, scores, labels, model.nms_thresh)[: model.detections_per_img]
    return [{"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}]


torch.manual_seed(0)
# Users drop boxes with a score under 0.5, and the model can do that before it suppresses overlaps.
options = {"score_thresh": 0.5} if edit("threshold_first") else {}
model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=21, **options).eval()
if edit("all_classes_at_once"):
    model.postprocess_detections = all_classes_at_once
for photo in [made_up.photo() for _ in range(sized(40))]:
    images = [to_tensor(photo)]
    with torch.no_grad(), stopwatch.step("infer"):
        (found,) = model(images)
    boxes = found["boxes"][found["scores"] > 0.5].tolist()

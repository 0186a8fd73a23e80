package main

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/cel/environment"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
)

// The scheduler gives up on a node after ten seconds. This only keeps a runaway search from hanging the run.
const searchTimeout = 2 * time.Minute

// allocation asks for the claims of one pod on one node.
type allocation struct {
	Features  structured.Features
	Node      *corev1.Node
	Slices    []*resourcev1.ResourceSlice
	Classes   classes
	Allocated []resourcev1.DeviceRequestAllocationResult
	Claims    []*resourcev1.ResourceClaim
}

// run gives a result for each claim, or none if they do not fit.
func (a allocation) run() ([]resourcev1.AllocationResult, error) {
	ctx, cancel := context.WithTimeout(context.Background(), searchTimeout)
	defer cancel()
	for _, claim := range a.Claims {
		setDefaults(claim)
	}
	cache := cel.NewCache(100, celFeatures(a.Features))
	allocator, err := structured.NewAllocator(ctx, a.Features, a.state(), a.Classes, a.Slices, cache)
	if err != nil {
		return nil, err
	}
	return allocator.Allocate(ctx, a.Node, a.Claims)
}

// state adds up earlier results, which is the scheduler's work and not the allocator's.
func (a allocation) state() structured.AllocatedState {
	state := structured.AllocatedState{
		AllocatedDevices:         sets.New[structured.DeviceID](),
		AllocatedSharedDeviceIDs: sets.New[structured.SharedDeviceID](),
		AggregatedCapacity:       structured.NewConsumedCapacityCollection(),
	}
	for _, result := range a.Allocated {
		device := structured.MakeDeviceID(result.Driver, result.Pool, result.Device)
		if result.ShareID == nil || !a.Features.ConsumableCapacity {
			state.AllocatedDevices.Insert(device)
			continue
		}
		state.AllocatedSharedDeviceIDs.Insert(structured.MakeSharedDeviceID(device, result.ShareID))
		state.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(device, result.ConsumedCapacity))
	}
	return state
}

// setDefaults stands in for the API server's defaulting, which is in no library.
func setDefaults(claim *resourcev1.ResourceClaim) {
	oneDevice := func(mode *resourcev1.DeviceAllocationMode, count *int64) {
		if *mode == "" {
			*mode = resourcev1.DeviceAllocationModeExactCount
		}
		if *mode == resourcev1.DeviceAllocationModeExactCount && *count == 0 {
			*count = 1
		}
	}
	for _, request := range claim.Spec.Devices.Requests {
		if request.Exactly != nil {
			oneDevice(&request.Exactly.AllocationMode, &request.Exactly.Count)
		}
		for i := range request.FirstAvailable {
			oneDevice(&request.FirstAvailable[i].AllocationMode, &request.FirstAvailable[i].Count)
		}
	}
}

type classes []*resourcev1.DeviceClass

func (c classes) List() ([]*resourcev1.DeviceClass, error) { return c, nil }

func (c classes) Get(name string) (*resourcev1.DeviceClass, error) {
	for _, class := range c {
		if class.Name == name {
			return class, nil
		}
	}
	return nil, fmt.Errorf("there is no DeviceClass %s", name)
}

func celFeatures(features structured.Features) cel.Features {
	return cel.Features{
		EnableConsumableCapacity: features.ConsumableCapacity,
		EnableListTypeAttributes: features.ListTypeAttributes,
	}
}

type selector struct {
	Features   structured.Features
	Expression string
}

// compile holds a selector to what the API server asks of a new one, and gives its estimated cost.
func (s selector) compile() (uint64, error) {
	if len(s.Expression) > resourcev1.CELSelectorExpressionMaxLength {
		return 0, fmt.Errorf("the selector is over %d bytes long", resourcev1.CELSelectorExpressionMaxLength)
	}
	options := cel.Options{EnvType: new(environment.NewExpressions)}
	result := cel.GetCompiler(celFeatures(s.Features)).CompileCELExpression(s.Expression, options)
	if result.Error != nil {
		return 0, fmt.Errorf("selector %s: %w", s.Expression, result.Error)
	}
	if result.MaxCost > resourcev1.CELSelectorExpressionMaxCost {
		return 0, fmt.Errorf("selector %s: its cost of %d is over the limit", s.Expression, result.MaxCost)
	}
	return result.MaxCost, nil
}

// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract SetupTest is Harness {
    function setUp() external {
        _deploy(5);
    }

    function create(F.Terms memory terms, address[] memory aggregators, bytes memory model) external {
        _create(terms, aggregators, model);
    }

    function testTermsAreKeptAndPublished() external {
        F.Terms memory terms = _terms(5);
        address[] memory aggregators = _aggregators(3);
        VM.expectEmit();
        emit F.Created(1, address(this), terms, aggregators, _cid(0), _cid(7));
        fed = _create(terms, aggregators, _cid(7));
        VM.assertEq(
            bytes.concat(
                abi.encode(fed.ROUNDS(), fed.DEADLINE_S(), fed.MIN_PEERS(), fed.STAKE_WEI()),
                abi.encode(fed.REWARD_PER_HALVING_WEI(), fed.LEAVE_DELAY_S(), fed.TIMEOUT_S())
            ),
            abi.encode(terms),
            "terms"
        );
        VM.assertEq(
            abi.encode(fed.OWNER(), fed.FIRST_BLOCK(), fed.poolWei(), fed.model()),
            abi.encode(this, block.number, POOL, _cid(7)),
            "owner, block, pool and model"
        );
        _isAt(F.Phase.Setup, 0);
    }

    function testQuorumIsTheSmallestMajority() external {
        uint8[6] memory quorums = [1, 2, 2, 3, 3, 4];
        for (uint256 i; i < quorums.length; ++i) {
            VM.assertEq(_create(_terms(1), _aggregators(i + 1), _cid(0)).QUORUM(), quorums[i], "quorum");
        }
    }

    function testBadTermsAreRefused() external {
        F.Terms memory good = F.Terms(1, 1, 1, 0, 0, 0, 1);
        address[] memory aggregators = _aggregators(2);
        _bad(F.Terms(0, 1, 1, 0, 0, 0, 1), aggregators, _cid(0));
        _bad(F.Terms(type(uint16).max, 1, 1, 0, 0, 0, 1), aggregators, _cid(0));
        _bad(F.Terms(1, 0, 1, 0, 0, 0, 1), aggregators, _cid(0));
        _bad(F.Terms(1, 1, 0, 0, 0, 0, 1), aggregators, _cid(0));
        _bad(F.Terms(1, 1, 1, 0, 0, 0, 0), aggregators, _cid(0));
        _bad(good, aggregators, "short");
        _bad(good, new address[](0), _cid(0));
        _bad(good, new address[](1), _cid(0));
        aggregators[1] = aggregators[0];
        _bad(good, aggregators, _cid(0));
    }

    function testOnlyTheOwnerManages(address caller) external {
        VM.assume(caller != address(this));
        _wait(365 days);
        bytes[6] memory calls = [
            abi.encodeCall(fed.admit, (new F.Admission[](0))),
            abi.encodeCall(fed.start, ()),
            abi.encodeCall(fed.reinstate, (A)),
            abi.encodeCall(fed.setName, (A, "name")),
            abi.encodeCall(fed.replace, (A, B, "age1")),
            abi.encodeCall(fed.close, ("why"))
        ];
        for (uint256 i; i < calls.length; ++i) {
            VM.prank(caller);
            (, bytes memory reply) = address(fed).call(calls[i]);
            VM.assertEq(reply, abi.encodeWithSelector(F.NotOwner.selector, caller), "error");
        }
    }

    function testAdmissionIsOnceAndChecked() external {
        VM.expectEmit();
        emit F.Admitted(A, 100, "clinic");
        _admit(A, 100, "clinic");
        VM.assertEq(abi.encode(_member(A).status), abi.encode(F.Status.Admitted), "status");
        _refused(F.WrongStatus.selector, abi.encode(A, F.Status.Admitted));
        _admit(A, 200, "clinic");
        _refused(F.BadAdmission.selector, abi.encode(B));
        _admit(B, 0, "empty");
        _refused(F.BadAdmission.selector, abi.encode(0));
        _admit(address(0), 1, "nobody");
        _refused(F.BadLength.selector, abi.encode(65));
        _admit(B, 1, string(new bytes(65)));
    }

    function testAnyoneButAPeerIsNamed() external {
        string memory longest = string(new bytes(64));
        VM.expectEmit();
        emit F.Named(A, longest);
        fed.setName(A, longest);
        _refused(F.BadLength.selector, abi.encode(65));
        fed.setName(A, string(new bytes(65)));
        _admit(B, 1, "clinic");
        _refused(F.WrongStatus.selector, abi.encode(B, F.Status.Admitted));
        fed.setName(B, "other");
        _join(B, STAKE);
        _leave(B);
        _refused(F.WrongStatus.selector, abi.encode(B, F.Status.Left));
        fed.setName(B, "other");
    }

    function testJoiningTakesAdmissionAndTheExactStake(uint96 wrongWei) external {
        VM.assume(wrongWei != STAKE);
        _refused(F.WrongStatus.selector, abi.encode(A, F.Status.Unknown));
        _join(A, STAKE);
        _admit(A, 1, "");
        _refused(F.WrongStake.selector, abi.encode(wrongWei, STAKE));
        _join(A, wrongWei);
        VM.expectEmit();
        emit F.Joined(A, 1, STAKE);
        _join(A, STAKE);
        _refused(F.AlreadyExpected.selector, abi.encode(A));
        _join(A, 0);
    }

    function testStartNeedsEnoughPeersAndHappensOnce() external {
        _admit(A, 1, "");
        _admit(B, 1, "");
        _join(A, STAKE);
        _refused(F.TooFewPeers.selector, abi.encode(1, 2));
        fed.start();
        _join(B, STAKE);
        VM.expectEmit();
        emit F.RoundOpened(1, uint40(block.timestamp + DEADLINE_S));
        fed.start();
        _refused(F.WrongPhase.selector, abi.encode(F.Phase.Open));
        fed.start();
    }

    function testFundingStopsAtTheLargestPool() external {
        VM.deal(address(this), type(uint96).max);
        VM.expectEmit();
        emit F.Funded(address(this), type(uint96).max - POOL);
        fed.fund{value: type(uint96).max - POOL}();
        _refused(F.PoolTooLarge.selector, abi.encode(2 ** 96));
        fed.fund{value: 1}();
    }

    function _bad(F.Terms memory terms, address[] memory aggregators, bytes memory model) private {
        _refused(F.BadTerms.selector, "");
        this.create(terms, aggregators, model);
    }
}
